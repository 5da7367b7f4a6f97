"""Joins the caches of single episodes into one batch, and parts them again.

transformers lets padding decay the DeltaNet state and shift its convolution window, so a batch padded
between turns would sample from the wrong distribution. Here no padding token is ever read: recurrent
states are stacked as they are, and only keys and values are padded, which a mask hides exactly.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer


class PreallocatedLayer(DynamicLayer):
    """Keys and values with spare room, since `DynamicLayer` copies them all for every token."""

    def __init__(self, rows: list[Any], room: int) -> None:
        super().__init__()
        filled = max(row.get_seq_length() for row in rows)
        _, heads, _, head_size = rows[0].keys.shape
        self.store = rows[0].keys.new_zeros(2, len(rows), heads, filled + room, head_size)
        for index, row in enumerate(rows):
            span = slice(filled - row.get_seq_length(), filled)
            self.store[0, index, :, span], self.store[1, index, :, span] = row.keys[0], row.values[0]
        self.keys, self.values = self.store[..., :filled, :]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        self.store[..., start:end, :] = torch.stack([key_states, value_states])
        self.keys, self.values = self.store[..., :end, :]
        return self.keys, self.values


def join(caches: list[Cache], room: int) -> Cache:
    """One row for each cache, aligned on the right, with room for `room` more tokens."""
    layers = []
    for rows in zip(*(cache.layers for cache in caches), strict=True):
        if isinstance(rows[0], DynamicLayer):
            layers.append(PreallocatedLayer(list(rows), room))
        else:
            layers.append(_recurrent_layer([(row, 0) for row in rows]))
    return Cache(layers=layers)


def part(batch: Cache, row: int, length: int) -> Cache:
    """The cache of one row, which holds `length` real tokens."""
    layers = []
    for layer in batch.layers:
        if isinstance(layer, PreallocatedLayer):
            single = DynamicLayer()
            single.update(*layer.store[:, row : row + 1, :, : layer.get_seq_length()][..., -length:, :])
            layers.append(single)
        else:
            layers.append(_recurrent_layer([(layer, row)]))
    return Cache(layers=layers)


def _recurrent_layer(rows: list[tuple[Any, int]]) -> Any:
    """A DeltaNet cache layer made of the given (layer, row) pairs."""
    stacked = copy.copy(rows[0][0])
    stacked.conv_states = {0: torch.stack([layer.conv_states[0][row] for layer, row in rows])}
    stacked.recurrent_states = {0: torch.stack([layer.recurrent_states[0][row] for layer, row in rows])}
    stacked.cumulative_length_linear = stacked.cumulative_length_linear.clone()
    return stacked
