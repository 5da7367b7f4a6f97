"""Where the tokens of a forward pass sit in their episodes."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Int


class Span(NamedTuple):
    """Describes packed training rows, pieces read into a cache, and single decoded tokens alike.

    An episode starts wherever `index` is zero, which resets all recurrent state. With a cache,
    a row holds one episode, and its padding comes last.
    """

    positions: Int[Array, "batch time 3"]  # M-RoPE: time, row, column.
    index: Int[Array, "batch time"]  # Tokens before this one in its episode, and so its place in the cache.
    valid: Bool[Array, "batch time"]
    slots: Int[Array, " batch"] | None = None  # Each row's cache slot; None for all slots in order.
