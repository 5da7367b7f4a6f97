"""Decides which worker takes which waiting request."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import islice

from act3d_jax.world.worker_process import Request

# How many waiting scenes a worker looks through for one that suits it.
_LOOKAHEAD = 64


class Backlog:
    """Waiting requests by scene. A scene goes to a worker that holds it, unless all of those are busy.

    The caller does the locking.
    """

    def __init__(self, workers: int, max_batch: int) -> None:
        self._max_batch = max_batch
        self._waiting: OrderedDict[str, deque[Request]] = OrderedDict()
        self._count = 0
        self._held: list[set[str]] = [set() for _ in range(workers)]
        self._idle = set(range(workers))

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request) -> None:
        self._waiting.setdefault(request[0], deque()).append(request)
        self._count += 1

    def take(self, worker: int) -> list[Request]:
        """The next batch for an idle worker. If it is not empty, the worker is busy until `finish`."""
        share = min(self._max_batch, -(-self._count // len(self._held)))
        batch: list[Request] = []
        # Only a worker with nothing else to do loads a second copy of a scene.
        while len(batch) < share and (path := self._next_scene(worker, may_copy=not batch)) is not None:
            requests = self._waiting.pop(path)
            batch += [requests.popleft() for _ in range(min(len(requests), share - len(batch)))]
            self._held[worker].add(path)
            if requests:
                # To the back of the line, so that a popular scene starves no other.
                self._waiting[path] = requests
        if batch:
            self._count -= len(batch)
            self._idle.remove(worker)
        return batch

    def finish(self, worker: int) -> None:
        self._idle.add(worker)

    def forget(self, worker: int, paths: Iterable[str] | None = None) -> None:
        """Notes that a worker no longer holds these scenes, or any."""
        self._held[worker] -= self._held[worker] if paths is None else set(paths)

    def _next_scene(self, worker: int, may_copy: bool) -> str | None:
        copy = None
        for path in islice(self._waiting, _LOOKAHEAD):
            if path in self._held[worker]:
                return path
            holders = [other for other, held in enumerate(self._held) if path in held]
            if not holders:
                return path
            if may_copy and copy is None and self._idle.isdisjoint(holders):
                copy = path
        return copy
