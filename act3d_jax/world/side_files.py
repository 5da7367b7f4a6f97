"""The materials, textures and buffers that a mesh on a bucket names."""

import posixpath
from contextlib import suppress
from typing import Any, Self

from trimesh.resolvers import Resolver

from act3d_jax.bucket import SCHEME, MissingObject
from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging


class SideFiles(Resolver):
    """A resolver for trimesh, which finds the same files as its own does beside a local mesh.

    trimesh drops a texture that it cannot get, whatever the cause. So a failure is raised again on exit.
    """

    def __init__(self, mesh: str, staging: Staging) -> None:
        self._folder, self._staging = posixpath.dirname(mesh).removeprefix(SCHEME), staging
        self._failure: Act3dError | None = None

    def get(self, key: str) -> bytes:
        name = key.strip()
        for candidate in dict.fromkeys((name.lstrip("/"), posixpath.basename(name))):
            path = posixpath.normpath(f"{self._folder}/{candidate}")
            if not path.startswith(f"{self._folder}/"):
                continue
            try:
                with suppress(MissingObject), self._staging.file(SCHEME + path) as file:
                    return file.read_bytes()
            except Act3dError as error:
                self._failure = error
                raise
        raise FileNotFoundError(name)

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    # trimesh needs these only to export, and to read archives.
    write = namespaced = keys = _unused

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._failure:
            raise self._failure
