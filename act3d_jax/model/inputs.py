"""From token ids and frames to the decoder's input, for the sampler and the trainer alike."""

from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Grid(Protocol):
    """The placeholder token, and how many rows and columns of it a frame has."""

    @property
    def token_id(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...


def place_tokens(
    tokens: Int[Array, "batch time"],
    index: Int[Array, "batch time"],
    valid: Bool[Array, "batch time"],
    grid: Grid,
) -> tuple[Int[Array, "batch time 3"], Int[Array, "batch time"], Int[Array, " batch"]]:
    """M-RoPE positions, each token's image feature (or -1), and how far each row moves the position on.

    Positions count from the start of the episode, or of the row if the episode began earlier.
    """
    is_image = valid & (tokens == grid.token_id)
    feature = jnp.cumsum(is_image, axis=1) - 1
    row, column = jnp.divmod(feature % (grid.rows * grid.columns), grid.columns)
    # An image takes a token per cell, but only as many positions as its longer side.
    ends_image = (row == grid.rows - 1) & (column == grid.columns - 1)
    advance = jnp.where(is_image, ends_image * max(grid.rows, grid.columns), valid)
    base = jnp.cumsum(advance, axis=1) - advance
    base -= jnp.take_along_axis(base, (jnp.arange(tokens.shape[1]) - index).clip(0), axis=1)
    positions = jnp.stack([base, base + is_image * row, base + is_image * column], axis=-1)
    return positions, jnp.where(is_image, feature, -1), advance.sum(axis=1)
