"""The host side of a rollout, for one batch shard: which episode is in which slot, and what it needs next.

This runs inside callbacks, where any JAX operation can deadlock. It sees only NumPy.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from act3d_jax.episode.play import Cue, Play, Player, Sample
from act3d_jax.errors import Act3dError
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.messages import DECODE, FINISHED, NO_TOKEN, READ, Reading, Report

PATIENCE = 0.05  # Seconds that a poll may wait for frames.


@dataclass
class _Seat:
    number: int
    player: Player[Any]
    slot: int = -1
    length: int = 0  # Tokens of the episode on the device.
    read: int = 0  # Of the current cue.
    tokens: list[int] = field(default_factory=list)  # Of the current turn.
    logprobs: list[float] = field(default_factory=list)


class Bridge:
    def __init__(
        self, layout: LoopLayout, plays: Iterator[tuple[int, Play[Any]]], finish: Callable[[int, Any], None]
    ) -> None:
        self._layout, self._plays, self._finish = layout, plays, finish
        self._free = list(range(layout.slots))
        # Episodes start before they have a slot, so that their scenes load while others decode.
        self._upcoming: deque[_Seat] = deque()
        self._waiting: list[_Seat] = []
        self._ready: deque[_Seat] = deque()
        self._decoding: list[_Seat] = []
        self.steps, self.waited_seconds = 0, 0.0

    def poll(self, report: Report) -> int:
        self._collect(report)
        deadline = time.monotonic() + PATIENCE
        while True:
            self._advance()
            # A step costs the same however few slots take part, so most of them should.
            now = time.monotonic()
            if len(self._waiting) <= len(self._ready) + len(self._decoding) or now > deadline:
                break
            needs = [seat.player.need for seat in self._waiting]
            wait([need for need in needs if isinstance(need, Future)], deadline - now, FIRST_COMPLETED)
            self.waited_seconds += time.monotonic() - now
        return READ if self._ready else DECODE if self._decoding or self._waiting else FINISHED

    def fetch(self) -> tuple[Reading, np.int32]:
        """The next reading, and whether another is ready."""
        reading = self._layout.empty_reading()
        seats = [self._ready.popleft() for _ in range(min(self._layout.read_rows, len(self._ready)))]
        for row, seat in enumerate(seats):
            cue = seat.player.need
            assert isinstance(cue, Cue)
            piece = self._next_piece(cue, seat.read)
            reading.slots[row], reading.episodes[row] = seat.slot, seat.number
            reading.start[row], reading.count[row] = seat.length, len(piece)
            reading.tokens[row, : len(piece)] = piece
            if self._layout.image.token_id in piece:
                reading.frames[row] = cue.frame
            seat.length += len(piece)
            seat.read += len(piece)
            if seat.read < len(cue.tokens):
                self._ready.append(seat)
            else:
                reading.limit[row] = cue.limit
                self._decoding.append(seat)
        return reading, np.int32(bool(self._ready))

    def _next_piece(self, cue: Cue, start: int) -> tuple[int, ...]:
        end, image = start + self._layout.piece_tokens, self._layout.image
        if cue.frame is not None:
            first = cue.tokens.index(image.token_id)
            if first < end < first + image.tokens:
                end = first
        return cue.tokens[start:end]

    def _collect(self, report: Report) -> None:
        drawn = report.tokens != NO_TOKEN
        self.steps += int(drawn.any(axis=1).sum())
        if not np.isfinite(report.logprobs[drawn]).all():
            raise Act3dError(
                "The model's probabilities are not finite; its weights are damaged or have diverged."
            )
        counts, tokens, logprobs = (
            drawn.sum(axis=0).tolist(),
            report.tokens.T.tolist(),
            report.logprobs.T.tolist(),
        )
        decoding, self._decoding = self._decoding, []
        for seat in decoding:
            count = counts[seat.slot]
            seat.tokens += tokens[seat.slot][:count]
            seat.logprobs += logprobs[seat.slot][:count]
            seat.length += count
            if report.remaining[seat.slot]:
                self._decoding.append(seat)
                continue
            seat.player.give(Sample(seat.tokens, seat.logprobs))
            seat.read, seat.tokens, seat.logprobs = 0, [], []
            if seat.player.need is None:
                self._free.append(seat.slot)
                self._finish(seat.number, seat.player.result)
            else:
                self._waiting.append(seat)

    def _advance(self) -> None:
        wanted = len(self._free) + self._layout.slots - len(self._upcoming)
        self._upcoming.extend(_Seat(number, Player(play)) for number, play in islice(self._plays, wanted))
        while self._free and self._upcoming:
            seat = self._upcoming.popleft()
            seat.slot = self._free.pop()
            self._waiting.append(seat)
        for seat in self._upcoming:
            seat.player.poll()
        waiting, self._waiting = self._waiting, []
        for seat in waiting:
            seat.player.poll()
            (self._ready if isinstance(seat.player.need, Cue) else self._waiting).append(seat)
