"""Packing transcripts of uneven length into micro-batches of a few shapes."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Transcript
from act3d_jax.runtime import hosts
from act3d_jax.runtime.schema import Config


class Rows(NamedTuple):
    """The model's input. Each row's trained tokens are listed first in `sources` and `targets`."""

    tokens: Int[Any, "row time"]
    index: Int[Any, "row time"]
    valid: Bool[Any, "row time"]
    frames: UInt8[Any, "row frame y x 3"]
    sources: Int[Any, "row target"]  # Where the hidden state that predicts each target lies.
    targets: Int[Any, "row target"]
    trained: Bool[Any, "row target"]


class MicroBatch(NamedTuple):
    rows: Rows
    episode: Int[np.ndarray, "row target"]  # Which transcript each target came from.
    sampler_logprobs: Float[np.ndarray, "row target"]

    def per_target(self, per_episode: np.ndarray) -> Float[np.ndarray, "row target"]:
        values = np.zeros(self.episode.shape, np.float32)
        values[self.rows.trained] = per_episode[self.episode[self.rows.trained]]
        return values


@dataclass(frozen=True)
class Packer:
    rows: int  # In a micro-batch, over this host's batch shards.
    row_tokens: int
    context: int  # The longest that a transcript can be.
    image: ImageGrid
    tokens_per_frame: int  # A row has room for one frame in this many tokens.
    max_frames: int = sys.maxsize  # In a row. Unused frames cost memory, and long rows are mostly text.

    @classmethod
    def choose(cls, config: Config, shards: int, context: int, image: ImageGrid, observation: int) -> Packer:
        rows, row_tokens = config.packing.rows * shards, config.packing.row_tokens
        frames = max(2 * (config.env.max_moves + 1), row_tokens // observation)
        return cls(rows, row_tokens, context, image, observation, frames)

    def pack(self, transcripts: Sequence[Transcript]) -> list[MicroBatch]:
        """All hosts get as many micro-batches, of the same shapes. One with less work pads them out."""
        own = [
            (max(len(one.token_ids), len(one.frames) * self.tokens_per_frame), len(one.frames))
            for one in transcripts
        ]
        everyone = [(np.reshape(sizes, (-1, 2)), rows) for sizes, rows in hosts.gather((own, self.rows))]
        longest, most_frames = map(int, np.concatenate([sizes for sizes, _ in everyone]).max(axis=0))
        room = self.row_length(longest), max(self.max_frames, most_frames)
        plans = [batched(_first_fit(sizes, room), rows) for sizes, rows in everyone]
        micro_batches = []
        for parts in zip_longest(*plans, fillvalue=()):
            pairs = zip(parts, everyone, strict=True)
            time = self.row_length(
                max(int(sizes[row, 0].sum()) for part, (sizes, _) in pairs for row in part)
            )
            micro_batches.append(self.fill(parts[jax.process_index()], transcripts, time, room[1]))
        return micro_batches

    def row_length(self, tokens: int) -> int:
        """`row_tokens` times 1, 1.5, 2, 3, 4, 6, ...: little padding, and few shapes to compile."""
        length = self.row_tokens
        while 2 * length <= tokens:
            length *= 2
        fitting = next(rung for rung in (length, length * 3 // 2, length * 2) if rung >= tokens)
        return min(fitting, max(self.context, self.row_tokens, tokens))

    def fill(
        self, members: Sequence[list[int]], transcripts: Sequence[Transcript], time: int, max_frames: int
    ) -> MicroBatch:
        shape = (self.rows, time)
        tokens, index, sources, targets, episode = (np.zeros(shape, np.int32) for _ in range(5))
        valid, trained, logprobs = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape, np.float32)
        frames = np.zeros(
            (self.rows, min(max_frames, time // self.tokens_per_frame), *self.image.frame_shape), np.uint8
        )
        for row, numbers in enumerate(members):
            chosen = [transcripts[number] for number in numbers]
            lengths = [len(transcript.token_ids) for transcript in chosen]
            used = sum(lengths)
            tokens[row, :used] = np.concatenate([transcript.token_ids for transcript in chosen])
            index[row, :used] = np.concatenate([np.arange(length) for length in lengths])
            valid[row, :used] = True
            for place, frame in enumerate(_frames(chosen)):
                frames[row, place] = frame
            places = np.flatnonzero(np.concatenate([transcript.model_mask for transcript in chosen]))
            first = row, slice(len(places))
            sources[first], targets[first], trained[first] = places - 1, tokens[row, places], True
            episode[first] = np.repeat(numbers, lengths)[places]
            logprobs[first] = np.concatenate([transcript.logprobs for transcript in chosen])[places]
        return MicroBatch(Rows(tokens, index, valid, frames, sources, targets, trained), episode, logprobs)


def _frames(transcripts: Sequence[Transcript]) -> Iterator[np.ndarray]:
    return (frame for transcript in transcripts for frame in transcript.frames)


def _first_fit(sizes: Int[np.ndarray, "episode 2"], row: tuple[int, int]) -> list[list[int]]:
    """Episodes and rows measure in tokens and frames."""
    rows: list[list[int]] = []
    room = np.tile(row, (len(sizes), 1))
    for number in np.argsort(-sizes[:, 0], kind="stable").tolist():
        first = int(np.argmax((room >= sizes[number]).all(axis=1)))
        if first == len(rows):
            rows.append([])
        rows[first].append(number)
        room[first] -= sizes[number]
    return rows
