"""What passes between device and host. Every shape is static."""

from typing import Any, NamedTuple

from jaxtyping import Float, Int, UInt8

NO_TOKEN = -1
FINISHED, DECODE, READ = 0, 1, 2  # Answers to a poll. Shards in step follow the highest.


class Report(NamedTuple):
    """Device to host: what was sampled since the last poll."""

    tokens: Int[Any, "step slot"]  # NO_TOKEN where the slot was not decoding.
    logprobs: Float[Any, "step slot"]
    remaining: Int[Any, " slot"]  # Zero once a turn is over.


class Reading(NamedTuple):
    """Host to device: the next piece of a cue, for a few slots. A piece holds a whole frame or none of it."""

    slots: Int[Any, " row"]  # Past the last slot for an unused row.
    episodes: Int[Any, " row"]
    start: Int[Any, " row"]  # Tokens that the episode already has; zero begins a new one.
    count: Int[Any, " row"]
    limit: Int[Any, " row"]  # Of the turn that follows; zero if another piece comes first.
    tokens: Int[Any, "row time"]
    frames: UInt8[Any, "row y x 3"]
