"""Where a row's mesh lies, and whether it is there."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from act3d_jax.episode.records import Question
from act3d_jax.errors import Act3dError

_SCANNET_DECIMATED = "_vh_clean_2.ply"
_SCANNET_DENSE = "_vh_clean.ply"
_MISSING_SHOWN = 5


def absolute(path: Path) -> Path:
    # Links are not followed: a mesh's textures, or its dense twin, lie beside the name and not the target.
    return Path(os.path.normpath(path.expanduser().absolute()))


def locate_mesh(mesh_path: str, folders: Sequence[Path], default: Path) -> str:
    """The path in the first folder that holds the mesh, else in `default`. ScanNet's is the dense mesh."""
    written = Path(mesh_path).expanduser()
    wanted = written.parent / written.name.replace(_SCANNET_DECIMATED, _SCANNET_DENSE)
    holders = (folder for folder in folders if (folder / wanted).is_file() or (folder / written).is_file())
    return str(absolute(next(holders, default) / wanted))


def require_meshes(questions: Iterable[Question]) -> None:
    """Raises one error that counts the missing meshes and names the first few."""
    paths = dict.fromkeys(question.mesh_path for question in questions)
    missing = [path for path in paths if not Path(path).is_file()]
    if not missing:
        return
    lines = [f"Missing {len(missing)} of {len(paths)} meshes. Check the data root."]
    lines += [f"  {path}" for path in missing[:_MISSING_SHOWN]]
    if len(missing) > _MISSING_SHOWN:
        lines.append(f"  and {len(missing) - _MISSING_SHOWN} more")
    if any(path.endswith(_SCANNET_DENSE) for path in missing):
        lines.append(
            f"ScanNet scenes need the dense *{_SCANNET_DENSE}; the decimated *{_SCANNET_DECIMATED} "
            "gives other pictures and is never used in its place."
        )
    raise Act3dError("\n".join(lines))
