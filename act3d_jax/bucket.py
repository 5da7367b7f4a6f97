"""Objects on Google Cloud Storage, by `gs://` address. The client is imported on first use."""

from __future__ import annotations

import os
import posixpath
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

from act3d_jax.errors import Act3dError

SCHEME = "gs://"
# As many as the client keeps connections.
_THREADS = 10
_PAGE = 1000


class MissingObject(Act3dError):
    """The object, that generation of it, or its bucket does not exist."""


class ChangedObject(Act3dError):
    """The object is not at the generation that a write required."""


class Stored(NamedTuple):
    url: str
    generation: int
    size: int

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(SCHEME)


def describe(url: str) -> Stored | None:
    if not _split(url)[1]:  # A bucket is no object.
        return None
    with suppress(MissingObject), _asking("read", url) as blob:
        blob.reload()
        return Stored(url, blob.generation, blob.size)
    return None


def read(url: str) -> bytes:
    with _asking("read", url) as blob:
        return blob.download_as_bytes()


def download(stored: Stored, file: Path) -> None:
    with _asking("download", stored.url, stored.generation) as blob, file.open("wb") as stream:
        blob.download_to_file(stream)


def write(url: str, data: bytes, if_generation: int | None = None) -> int:
    """The new generation. `if_generation=0` requires that there is no such object yet."""
    with _asking("write", url) as blob:
        blob.upload_from_string(data, "application/octet-stream", if_generation_match=if_generation)
        return blob.generation


def upload(file: Path, url: str) -> None:
    with _asking("write", url) as blob:
        blob.upload_from_filename(file)


def delete(url: str) -> None:
    with suppress(MissingObject), _asking("delete", url) as blob:
        blob.delete()


def files_in(folder: str, recursive: bool = False, limit: int | None = None) -> list[Stored]:
    root, _ = _split(folder)
    with _listing(folder, delimiter=None if recursive else "/", max_results=limit) as blobs:
        # Some tools mark a folder with an empty object whose name ends in a slash.
        files = (blob for blob in blobs if not blob.name.endswith("/"))
        return [Stored(f"{root}/{blob.name}", blob.generation, blob.size) for blob in files]


def folders_in(folder: str) -> list[str]:
    with _listing(folder, delimiter="/") as blobs:
        return [prefix.split("/")[-2] for page in blobs.pages for prefix in page.prefixes]


def existing(urls: Iterable[str]) -> set[str]:
    """Those that name an object. Neighbours share a request."""
    shares = []
    for _, group in groupby(sorted(set(urls)), key=lambda url: _split(url)[0]):
        neighbours = list(group)
        shares += batched(neighbours, -(-len(neighbours) // _THREADS))
    return set().union(*in_parallel(_scan, shares))


def in_parallel[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(work, items))


def _scan(urls: tuple[str, ...]) -> set[str]:
    """Lists a page from each name that no earlier page reached, which skips the objects in between."""
    root, names = _split(urls[0])[0], [_split(url)[1] for url in urls]
    # Rights may be granted on a folder alone.
    folder = f"{root}/{posixpath.commonpath(map(posixpath.dirname, names))}"
    found, start = set(), 0
    while start < len(names):
        span = {"start_offset": names[start], "end_offset": names[-1] + " "}
        with _listing(folder, max_results=_PAGE, fields="items(name),nextPageToken", **span) as blobs:
            page = [blob.name for blob in blobs]
        found.update(f"{root}/{name}" for name in page)
        start = bisect_right(names, page[-1]) if len(page) == _PAGE else len(names)
    return found.intersection(urls)


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.removeprefix(SCHEME).partition("/")
    return SCHEME + bucket, name


@contextmanager
def _listing(folder: str, **options: Any) -> Generator[Any]:
    with _asking("list", folder.rstrip("/") + "/") as blob:
        yield blob.bucket.list_blobs(prefix=blob.name, **options)


@contextmanager
def _asking(verb: str, url: str, generation: int | None = None) -> Generator[Any]:
    """Yields the client's handle on `url`, and words the client's errors."""
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage.exceptions import DataCorruption

    root, name = _split(url)
    failure = f"Cannot {verb} {url}"
    try:
        yield _client().bucket(root.removeprefix(SCHEME)).blob(name, generation=generation)
    except exceptions.NotFound:
        absent = "its bucket" if verb in ("write", "list") else "it"
        raise MissingObject(f"{failure}: {absent} does not exist.") from None
    except exceptions.PreconditionFailed:
        raise ChangedObject(f"{failure}: another process has changed it.") from None
    except (exceptions.Forbidden, exceptions.Unauthorized) as error:
        raise Act3dError(
            f"{failure}: access was refused ({error.message}). Check the account's rights on the bucket, "
            "or run `gcloud auth application-default login`."
        ) from None
    except (exceptions.GoogleAPIError, GoogleAuthError, DataCorruption, OSError, ValueError) as error:
        raise Act3dError(f"{failure}: {error}") from None


@cache
def _client() -> Any:
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud.storage import Client

    try:
        return Client(project=None)
    except DefaultCredentialsError:  # A public bucket needs none.
        return Client.create_anonymous_client()
