"""Local copies of a bucket's objects, in a cache that the processes of one machine share."""

from __future__ import annotations

import fcntl
import hashlib
import math
import os
import shutil
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from act3d_jax import bucket
from act3d_jax.bucket import Stored
from act3d_jax.errors import Act3dError


@dataclass(frozen=True)
class Staging:
    """Keeps `folder` within `max_bytes` by deleting the least recently used copies that nobody holds.

    Each copy is a folder named ADDRESS-VERSION-BYTES, so its room is reserved before it is downloaded.
    Its holders share a lock on it, which the system releases if they are killed.
    """

    folder: Path
    max_bytes: float = math.inf

    @classmethod
    def for_scenes(cls, cache: str, gigabytes: float) -> Staging:
        return cls(cache_folder(cache, "scenes"), gigabytes * 1e9)

    @contextmanager
    def file(self, url: str) -> Generator[Path]:
        """A copy of the object as it is now, which stays until the block ends."""
        if (stored := bucket.describe(url)) is None:
            raise bucket.MissingObject(f"{url} does not exist.")
        with self.files(url, [stored], [stored]) as folder:
            yield folder / stored.name

    @contextmanager
    def files(self, url: str, objects: Sequence[Stored], wanted: Sequence[Stored]) -> Generator[Path]:
        """A folder with `wanted`, which are some of the `objects` that `url` now consists of."""
        entry = self.folder / f"{_digest(url)}-{_digest(repr(objects))}-{sum(one.size for one in objects)}"
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with folder_lock(self.folder), ExitStack() as hold:
                    (entry / "files").mkdir(parents=True, exist_ok=True)
                    hold.enter_context(folder_lock(entry, fcntl.LOCK_SH))
                    # The file system's own clock is too coarse to order uses.
                    os.utime(entry, ns=(time.time_ns(), time.time_ns()))
                    if not self._make_room(entry):
                        stack.callback(self._trim, entry)
                    stack.push(hold.pop_all())
                with folder_lock(entry / "files"):
                    absent = [one for one in wanted if not (entry / "files" / one.name).exists()]
                    bucket.in_parallel(partial(_download, entry), absent)
            except OSError as error:
                raise Act3dError(f"Cannot copy {url} into {self.folder} (data.cache): {error}") from None
            yield entry / "files"

    def _trim(self, current: Path) -> None:
        with folder_lock(self.folder):
            self._make_room(current)

    def _make_room(self, current: Path) -> bool:
        """Deletes other versions of `current`, then the oldest copies. False if held ones do not fit."""
        address = current.name.partition("-")[0]
        sizes = {}
        for name in os.listdir(self.folder):  # noqa: PTH208
            outdated = name.startswith(address) and name != current.name
            size = name.rpartition("-")[2]
            if size.isdigit() and not (outdated and _evict(self.folder / name)):
                sizes[name] = int(size)
        excess = sum(sizes.values()) - self.max_bytes
        if excess > 0:
            for name in sorted(sizes, key=lambda name: (self.folder / name).stat().st_mtime_ns):
                if excess > 0 and _evict(self.folder / name):
                    excess -= sizes[name]
        return excess <= 0


def cache_folder(cache: str, kind: str) -> Path:
    if "://" in cache:
        raise Act3dError(f"data.cache must be a folder on this machine, not {cache}.")
    return Path(cache).expanduser().absolute() / kind


def _download(entry: Path, stored: Stored) -> None:
    unfinished = entry / f"{_digest(stored.name)}.partial"
    bucket.download(stored, unfinished)
    unfinished.rename(entry / "files" / stored.name)


def _evict(entry: Path) -> bool:
    with suppress(BlockingIOError), folder_lock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(entry)
        return True
    return False


@contextmanager
def folder_lock(folder: Path, mode: int = fcntl.LOCK_EX) -> Generator[None]:
    """Among the processes of this machine."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
