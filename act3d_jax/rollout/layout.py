"""The static sizes of the rollout loop."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from act3d_jax.episode.images import ImageGrid
from act3d_jax.rollout.messages import Reading
from act3d_jax.runtime.schema import RolloutSettings


@dataclass(frozen=True)
class LoopLayout:
    slots: int  # Episodes in flight on each batch shard.
    capacity: int  # Tokens that a slot can hold.
    poll_tokens: int
    piece_tokens: int
    read_rows: int
    image: ImageGrid
    stop_ids: tuple[int, ...]

    @classmethod
    def choose(
        cls,
        settings: RolloutSettings,
        slots: int,
        capacity: int,
        observation: int,
        image: ImageGrid,
        stop_ids: tuple[int, ...],
    ) -> LoopLayout:
        """A piece is long enough for an observation of `observation` tokens; longer cues take several."""
        piece = observation + 1 + -(observation + 1) % 8
        rows = min(slots, max(1, settings.read_tokens // piece))
        return cls(slots, capacity, settings.poll_tokens, piece, rows, image, stop_ids)

    def empty_reading(self) -> Reading:
        rows = self.read_rows
        return Reading(
            np.full(rows, self.slots, np.int32),
            *(np.zeros(rows, np.int32) for _ in range(4)),
            tokens=np.zeros((rows, self.piece_tokens), np.int32),
            frames=np.zeros((rows, *self.image.frame_shape), np.uint8),
        )
