"""A pool of render processes behind a cache of recent views."""

from __future__ import annotations

import os
from concurrent.futures import Future
from threading import Condition, Lock, Thread
from typing import Any, Self

from cachetools import LRUCache

from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging
from act3d_jax.world.backlog import Backlog
from act3d_jax.world.camera import Bounds, Camera, Lens
from act3d_jax.world.view import View
from act3d_jax.world.worker_process import Reply, Request, WorkerLost, WorkerProcess

ATTEMPTS = 3
# Three downward turns end 4e-6 past the vertical, and that remainder sets the frame's roll. Nine digits keep
# it, and still merge poses that differ by rounding error.
_POSE_SCALE = 1e9
_ENTRY_OVERHEAD = 1024
_MAX_CACHED_BOUNDS = 100_000
# Small frames travel in batches, because each wait on a socket can cost a wait for the GIL too.
_BATCH_PIXELS, _MAX_BATCH = 640 * 480, 32


class RenderPool:
    """Renders views in `workers` processes, each with `scene_cache_mb` of scenes. Any thread may use it.

    A worker that dies, or is silent for `timeout` seconds, is replaced and its requests are tried again.
    Meshes at `gs://` addresses need `staging`.
    """

    def __init__(
        self,
        lens: Lens,
        workers: int,
        scene_cache_mb: int = 2048,
        frame_cache_mb: int = 1024,
        timeout: float = 300,
        staging: Staging | None = None,
    ) -> None:
        if workers < 1:
            raise Act3dError(f"Rendering needs at least one worker, not {workers}.")
        self.lens = lens
        self._lock = Lock()
        self._changed = Condition(self._lock)
        self._closed = False
        self._views = LRUCache(frame_cache_mb * 2**20, getsizeof=_view_bytes)
        self._bounds = LRUCache(_MAX_CACHED_BOUNDS)
        self._unanswered: dict[Request, Future[Any]] = {}
        self._backlog = Backlog(workers, max(1, min(_MAX_BATCH, _BATCH_PIXELS // (lens.width * lens.height))))
        self._workers = [
            WorkerProcess(lens, int(scene_cache_mb * 2**20), timeout, staging) for _ in range(workers)
        ]
        for index in range(workers):
            Thread(target=self._feed, args=(index,), name=f"render-{index}", daemon=True).start()

    def view(self, mesh_path: str, camera: Camera, depth: bool = False) -> Future[View]:
        """The view from `camera`. Its arrays are read-only, because other callers get the same ones."""
        # The rounded pose is the one rendered, so a frame never depends on what was asked for earlier.
        pose = tuple([round(value * _POSE_SCALE) / _POSE_SCALE for value in camera.eye + camera.at])
        return self._submit((os.fspath(mesh_path), pose, depth))

    def bounds(self, mesh_path: str) -> Future[Bounds]:
        return self._submit((os.fspath(mesh_path), None, False))

    def close(self) -> None:
        """Stops the workers, and fails every request that has no answer yet."""
        with self._lock:
            self._closed = True
            unanswered, self._unanswered = self._unanswered, {}
            self._views.clear()
            self._changed.notify_all()
        for worker in self._workers:
            worker.close()
        for (path, _, _), future in unanswered.items():
            future.set_exception(Act3dError(f"The render pool closed before it reached {path}."))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cache_for(self, request: Request) -> LRUCache:
        return self._bounds if request[1] is None else self._views

    def _submit(self, request: Request) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._closed:
                raise Act3dError(f"Cannot render {request[0]}: the render pool is closed.")
            cached = self._cache_for(request).get(request)
            if cached is not None:
                future.set_result(cached)
            elif request in self._unanswered:
                return self._unanswered[request]
            else:
                # Marked as running so that one caller cannot cancel it for the others.
                future.set_running_or_notify_cancel()
                self._unanswered[request] = future
                self._backlog.add(request)
                self._changed.notify_all()
        return future

    def _feed(self, worker: int) -> None:
        while batch := self._next_batch(worker):
            replies: list[Reply]
            try:
                replies = self._ask(worker, batch)
            except (
                Exception
            ) as error:  # Such as no memory for a new process. The callers must not wait forever.
                replies = [Act3dError(f"Cannot render {path}: {error!r}") for path, _, _ in batch]
            self._deliver(worker, batch, replies)

    def _next_batch(self, worker: int) -> list[Request]:
        with self._lock:
            while not self._closed:
                if batch := self._backlog.take(worker):
                    if self._backlog:
                        # Others may have been leaving these requests to this worker, which is now busy.
                        self._changed.notify_all()
                    return batch
                self._changed.wait()
        return []

    def _ask(self, worker: int, batch: list[Request], attempt: int = 1) -> list[Reply]:
        try:
            replies, dropped = self._workers[worker].exchange(batch)
        except WorkerLost as lost:
            with self._lock:
                self._backlog.forget(worker)
            if attempt == ATTEMPTS:
                return [
                    Act3dError(f"Rendering {batch[0][0]} failed {ATTEMPTS} times. The last worker {lost}.")
                ]
            # One at a time, so that only the request that kills workers fails.
            return [self._ask(worker, [request], attempt + 1)[0] for request in batch]
        with self._lock:
            self._backlog.forget(worker, dropped)
        return replies

    def _deliver(self, worker: int, batch: list[Request], replies: list[Reply]) -> None:
        with self._lock:
            if self._closed:
                return
            self._backlog.finish(worker)
            futures = [self._unanswered.pop(request) for request in batch]
            for request, reply in zip(batch, replies, strict=True):
                cache = self._cache_for(request)
                if not isinstance(reply, Act3dError) and cache.getsizeof(reply) <= cache.maxsize:
                    cache[request] = reply
        # Outside the lock, because a future's callbacks may submit more.
        for future, reply in zip(futures, replies, strict=True):
            if isinstance(reply, Act3dError):
                future.set_exception(reply)
            else:
                future.set_result(reply)


def _view_bytes(view: View) -> int:
    return _ENTRY_OVERHEAD + sum(array.nbytes for array in view if array is not None)
