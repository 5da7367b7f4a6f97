"""Files and folders, local or on a bucket, written so that an interruption never passes for a whole one."""

import json
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etils import epath

from act3d_jax import bucket
from act3d_jax.bucket import SCHEME, is_remote
from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging, cache_folder, folder_lock

type AnyPath = str | os.PathLike[str]

# A bucket cannot rename a folder, so this object lies in one for as long as it is being replaced.
UNFINISHED = ".act3d-unfinished"
_ADDRESS = re.compile(r"[a-zA-Z][a-zA-Z0-9+]*://|gs:/")
# By address: the hold that keeps other processes from deleting this one's copy of a folder.
_holds: dict[str, ExitStack] = {}


def as_path(path: AnyPath) -> epath.Path:
    """A `gs://` address, or an absolute local path."""
    text = locate(path)
    if is_remote(text):
        import fsspec.config

        # gcsfs would remember every listing for good, and miss what other clients and hosts write.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(text)


def locate(path: AnyPath, folder: AnyPath = "") -> str:
    """The full name of `path`, which starts from `folder` if it is relative. Links are not followed."""
    text = os.fspath(path)
    if not _ADDRESS.match(text):
        text = posixpath.join(posixpath.expanduser(folder), posixpath.expanduser(text))
    if not _ADDRESS.match(text):
        return posixpath.abspath(text)
    if not re.match(rf"{SCHEME}\w", text):
        raise Act3dError(f"{text} is neither a local path nor an address of the form gs://BUCKET/NAME.")
    return SCHEME + posixpath.normpath(text.removeprefix(SCHEME))


def is_absolute(path: str) -> bool:
    """Whether `locate` gives the same from any folder."""
    return bool(_ADDRESS.match(path)) or posixpath.isabs(posixpath.expanduser(path))


def existing_files(paths: Iterable[str]) -> set[str]:
    """Those of these full names that are files, in few requests."""
    paths = set(paths)
    local = {path for path in paths if not is_remote(path) and Path(path).is_file()}
    return local | bucket.existing(filter(is_remote, paths))


def exists(path: AnyPath) -> bool:
    """Whether there is a file or a folder, whole or not."""
    url = os.fspath(path)
    if not is_remote(url):
        return Path(url).exists()
    # More than one, because the first may be markers of empty folders.
    return bool(bucket.files_in(url, recursive=True, limit=10) or bucket.describe(url))


def is_whole(folder: AnyPath) -> bool:
    """Whether there is a folder that `atomic_folder` is not halfway through."""
    url = os.fspath(folder)
    if not is_remote(url):
        return Path(url).is_dir()
    return exists(url) and not _is_unfinished(url)


def read_if_present(path: AnyPath) -> bytes | None:
    try:
        return bucket.read(os.fspath(path)) if is_remote(path) else Path(path).read_bytes()
    except (FileNotFoundError, bucket.MissingObject):
        return None


def write_atomically(path: AnyPath, content: str | bytes) -> None:
    """Makes the file's folder if need be."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        bucket.write(os.fspath(path), data)
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def write_json(path: AnyPath, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def require_empty(folder: AnyPath) -> None:
    """What an interrupted `atomic_folder` left does not count."""
    if is_remote(folder):
        taken = exists(folder) and not _is_unfinished(locate(folder))
    else:
        local = Path(folder)
        taken = local.exists() and (not local.is_dir() or any(local.iterdir()))
    if taken:
        raise Act3dError(f"{folder} already holds files. Choose another folder, or empty this one.")


@contextmanager
def atomic_folder(target: AnyPath) -> Generator[Path]:
    """Yields an empty local folder that takes the place of `target` if the block succeeds."""
    if is_remote(target):
        with TemporaryDirectory(prefix="act3d-") as scratch:
            yield Path(scratch)
            _publish(Path(scratch), locate(target))
        return
    target = Path(target).resolve()
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if target.exists():
            shutil.rmtree(target)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_once(target: AnyPath, fill: Callable[[Path], object]) -> None:
    """Has `fill` make the folder, unless it is whole. Of a machine's processes, only one does."""
    if is_whole(target):
        return
    with ExitStack() as stack:
        if not is_remote(target):
            (parent := Path(target).parent).mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder_lock(parent))
        if not is_whole(target):
            fill(stack.enter_context(atomic_folder(target)))


def local_copy(folder: AnyPath, cache: str, weights: bool = True) -> Path:
    """A local folder as it is, or a copy of a bucket folder's top-level files under `cache`.

    The copy stays until this process ends, or asks for the folder again after it has changed.
    """
    url = locate(folder)
    if not is_remote(url):
        return Path(url)
    objects = bucket.files_in(url)
    if not objects:
        raise Act3dError(f"{url} holds no files.")
    if any(stored.name == UNFINISHED for stored in objects):
        raise Act3dError(
            f"{url} is only partly uploaded. Let the command that writes it finish, or rerun it."
        )
    wanted = [stored for stored in objects if weights or not stored.name.endswith(".safetensors")]
    hold = _holds.setdefault(url, ExitStack())
    hold.close()
    return hold.enter_context(Staging(cache_folder(cache, "folders")).files(url, objects, wanted))


def _is_unfinished(folder: str) -> bool:
    return bucket.describe(f"{folder}/{UNFINISHED}") is not None


def _publish(folder: Path, url: str) -> None:
    marker = f"{url}/{UNFINISHED}"
    bucket.write(marker, b"")
    bucket.in_parallel(bucket.delete, {old.url for old in bucket.files_in(url, recursive=True)} - {marker})
    names = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    # Other programs know nothing of the marker, but none loads a model that has no config.
    for group in (names - {"config.json"}, names & {"config.json"}):
        bucket.in_parallel(lambda name: bucket.upload(folder / name, f"{url}/{name}"), group)
    bucket.delete(marker)
