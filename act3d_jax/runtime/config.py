"""Config files: finding one, applying overrides, and checking the result against the schema."""

import difflib
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from pydantic import ValidationError

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.schema import Config

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def paper_config() -> Any:
    """A ConfigDict of every setting at the paper's value, for a config file to change."""
    # The schema checks names and types afterwards, with better messages.
    return ConfigDict(Config().model_dump(), type_safe=False)


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> Config:
    """Loads a config file or a shipped config. Overrides are dotted names with values, which may be text."""
    path = _find(name)
    try:
        settings = flatten(runpy.run_path(str(path))["get_config"]().to_dict())
    except Exception as error:
        raise Act3dError(
            f"{path} must define get_config(), returning a ConfigDict. {type(error).__name__}: {error}"
        ) from error
    defaults = flatten(Config().model_dump())
    settings |= overrides or {}
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in defaults:
            close = difflib.get_close_matches(key, defaults, n=1)
            raise Act3dError(f"Unknown setting {key}." + (f" Did you mean {close[0]}?" if close else ""))
        section, _, field = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = None if value == "None" else value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise Act3dError("Impossible setting: " + "; ".join(map(_describe, error.errors()))) from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.py"))}
    if path.stem in shipped and str(path.parent) in (".", "configs"):
        return shipped[path.stem]
    raise Act3dError(f"No config file {name}. The shipped configs are {', '.join(shipped)}.")


def _describe(problem: Any) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    return f"{'.'.join(problem['loc'])}={problem['input']!r}: {problem['msg'].lower()}"
