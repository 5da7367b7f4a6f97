"""What the commands share: `--config` with its overrides, and errors without tracebacks."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tqdm.contrib.logging import logging_redirect_tqdm

from act3d_jax.errors import Act3dError, Preempted, SharedError
from act3d_jax.runtime.config import load_config
from act3d_jax.runtime.schema import Config

CHECKPOINT_HELP = "a run's folder, an Orbax step, a Hugging Face folder or a hub id"
PREEMPTED = 75  # EX_TEMPFAIL: run the command again.
_OVERRIDE = "--config."


def make_parser(name: str, description: str | None, example: str) -> argparse.ArgumentParser:
    program = f"python -m act3d_jax.{name}"
    return argparse.ArgumentParser(
        program, description=description, epilog=f"Example: {program} {example}", allow_abbrev=False
    )


def parse_with_config(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> tuple[Any, Config]:
    parser.add_argument(
        "--config",
        required=True,
        help="a config file, or the name of a shipped one; --config.SECTION.NAME=VALUE changes a setting",
    )
    overrides, others = {}, []
    words = iter(sys.argv[1:] if arguments is None else arguments)
    for word in words:
        if word.startswith(_OVERRIDE):
            name, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            if not equals and (value := next(words, "--")).startswith("--"):
                parser.error(f"{word} needs a value")
            overrides[name] = value
        else:
            others.append(word)
    flags = parser.parse_args(others)
    if getattr(flags, "workdir", None):
        overrides["workdir"] = flags.workdir
    return flags, load_config(flags.config, overrides)


def run_command(main: Callable[[], None]) -> None:
    logger = logging.getLogger("act3d_jax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with logging_redirect_tqdm([logger]):
            main()
    except Preempted as notice:
        logger.info("%s", notice)
        sys.exit(PREEMPTED)
    except SharedError as error:
        sys.exit(f"Error: {error}")
    except (Act3dError, OSError) as error:
        _leave(f"Error: {error}", 1)
    except KeyboardInterrupt:
        _leave("Interrupted.", 130)
    except Exception:
        _leave(traceback.format_exc(), 1)


def _leave(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        # An orderly exit would wait for the other hosts, which are waiting for this one.
        os._exit(status)
    sys.exit(status)
