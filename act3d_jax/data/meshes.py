"""Where a row's mesh lies, and whether it is there."""

import posixpath
from collections.abc import Iterable, Sequence

from act3d_jax.episode.records import Question
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import existing_files, locate

_SCANNET_DECIMATED = "_vh_clean_2.ply"
_SCANNET_DENSE = "_vh_clean.ply"
_MISSING_SHOWN = 5


def find_holders(mesh_paths: Iterable[str], folders: Sequence[str]) -> dict[str, str]:
    """For each path that is found, the first folder that holds it. All are asked about at once."""
    holders: dict[str, str] = {}
    unfound = set(mesh_paths)
    for folder in dict.fromkeys(folders):
        names = {path: (locate(path, folder), locate_mesh(path, folder)) for path in unfound}
        present = existing_files(name for pair in names.values() for name in pair)
        holders |= {path: folder for path, pair in names.items() if present.intersection(pair)}
        unfound -= holders.keys()
    return holders


def locate_mesh(mesh_path: str, folder: str) -> str:
    """ScanNet's is the dense mesh."""
    # Links are not followed: a mesh's textures, or its dense twin, lie beside the name and not the target.
    parent, name = posixpath.split(locate(mesh_path, folder))
    return posixpath.join(parent, name.replace(_SCANNET_DECIMATED, _SCANNET_DENSE))


def require_meshes(questions: Iterable[Question]) -> None:
    """Raises one error that counts the missing meshes and names the first few."""
    paths = dict.fromkeys(question.mesh_path for question in questions)
    present = existing_files(paths)
    missing = [path for path in paths if path not in present]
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
