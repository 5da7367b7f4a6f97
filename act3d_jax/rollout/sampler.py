"""Runs the rollout loop over the mesh, with each batch shard joined to a bridge on the host that owns it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from act3d_jax.episode.play import Play
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import CachedQwen35, Qwen35
from act3d_jax.model.sharding import in_step
from act3d_jax.rollout import loop
from act3d_jax.rollout.bridge import Bridge
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.memory import decoding_shapes, slot_shapes
from act3d_jax.rollout.messages import FINISHED, Reading, Report
from act3d_jax.runtime import hosts
from act3d_jax.runtime.mesh import BATCH_AXES, TENSOR_AXIS
from act3d_jax.runtime.shards import Shards


class RolloutCost(NamedTuple):
    """Summed over this host's shards."""

    slot_steps: int  # Decoding steps times slots: the most tokens that could have been sampled.
    waited_seconds: float  # For frames.


class Sampler:
    """Compiles once, whatever the number of episodes, their limits or the temperature.

    The `callback` driver runs a whole rollout as one program. The `host` driver calls its parts from Python.
    """

    def __init__(
        self, like: Qwen35, layout: LoopLayout, mesh: Mesh, driver: Literal["callback", "host"] = "callback"
    ) -> None:
        self.layout, self.driver, self._shards = layout, driver, Shards(mesh)
        self._bridges: dict[int, Bridge] = {}
        self._errors: list[BaseException] = []
        self.weights = decoding_shapes(like, mesh)
        self.slots = slot_shapes(self.weights, layout.slots, layout.capacity, mesh)
        weights, slots = jax.tree.map(lambda leaf: leaf.sharding, (self.weights, self.slots))

        self.lay_out = jax.jit(CachedQwen35, out_shardings=weights)
        self._empty = jax.jit(partial(jax.tree.map, jnp.zeros_like, self.slots), out_shardings=slots)
        self.read = self._program(partial(loop.read, layout), slots)
        self.decode = self._program(partial(loop.decode, layout), (slots, self._shards.by_row))
        self.rollout = self._program(self._with_callbacks, slots)

    def run[Result](
        self,
        model: Qwen35,
        distribution: Distribution,
        key: jax.Array,
        plays: Mapping[int, Play[Result]],
        finish: Callable[[int, Result], None],
    ) -> RolloutCost:
        """Plays this host's episodes, and calls `finish` with each one's number and result as it ends."""
        shards, lock = self._shards, threading.Lock()

        def finish_alone(number: int, result: Result) -> None:
            with lock:
                finish(number, result)

        self._errors = []
        self._bridges = {
            shard: Bridge(self.layout, islice(plays.items(), turn, None, shards.held), finish_alone)
            for turn, shard in enumerate(shards.own)
        }
        try:
            with jax.set_mesh(shards.mesh):
                # Laying out borrows the memory that the cache is about to take.
                policy = loop.Policy(jax.block_until_ready(self.lay_out(model)), distribution, key)
                if self.driver == "host":
                    slots = self._from_python(policy, self._empty())
                else:
                    slots = self.rollout(policy, self._empty(), self.shard_numbers())
                jax.block_until_ready(slots.length)
        except BaseException as error:
            self._errors.append(error)  # After Ctrl-C, this ends the loop that is still running.
            raise
        hosts.together(self._raise_any_error)
        bridges = self._bridges.values()
        return RolloutCost(
            sum(bridge.steps for bridge in bridges) * self.layout.slots,
            sum(bridge.waited_seconds for bridge in bridges),
        )

    def shard_numbers(self) -> np.ndarray:
        return np.arange(self._shards.count, dtype=np.int32)

    def _program(self, function: Callable[..., Any], out_shardings: Any) -> Any:
        """Each batch shard runs `function` on its own rows, and the compiler lays out the tensor axis."""
        mesh = self._shards.mesh
        manual = set(BATCH_AXES if mesh.shape[TENSOR_AXIS] > 1 else mesh.axis_names)

        def on_every_shard(policy: loop.Policy, slots: loop.Slots, *rows: Any) -> Any:
            in_specs = (P(), *[P(BATCH_AXES)] * (1 + len(rows)))
            return jax.shard_map(
                function, in_specs=in_specs, out_specs=P(BATCH_AXES), axis_names=manual, check_vma=False
            )(policy, slots, *rows)

        return jax.jit(on_every_shard, donate_argnums=1, out_shardings=out_shardings)

    def _with_callbacks(self, policy: loop.Policy, slots: loop.Slots, shard: jax.Array) -> loop.Slots:
        def poll(report: Report) -> jax.Array:
            return in_step(self._call_host(self._poll, np.int32(0), shard, report))

        def fetch(after: jax.Array) -> tuple[Reading, jax.Array]:
            # The flag makes each fetch depend on the call before it, which fixes their order.
            reading, more = self._call_host(self._fetch, self._nothing(), shard, after)
            return reading, in_step(more)

        read, decode = partial(loop.read, self.layout, policy), partial(loop.decode, self.layout, policy)
        return loop.play_episodes(slots, read, decode, poll, fetch, jax.lax.while_loop)

    def _call_host(self, callback: Callable[..., Any], like: Any, shard: jax.Array, argument: Any) -> Any:
        """Calls once per batch shard."""

        def on_host(shard: Any, argument: Any) -> Any:
            answer = callback(int(np.asarray(shard)[0]), jax.tree.map(np.asarray, argument))
            return jax.tree.map(np.ravel, answer)

        def call(shard: jax.Array, argument: Any) -> Any:
            # For a TPU, JAX cannot lower a callback whose results differ in their number of dimensions.
            flat = io_callback(on_host, jax.eval_shape(lambda: jax.tree.map(np.ravel, like)), shard, argument)
            return jax.tree.map(lambda array, model: array.reshape(model.shape), flat, like)

        peers = self._shards.mesh.shape[TENSOR_AXIS]
        if peers == 1:
            return call(shard, argument)

        @jax.shard_map(
            in_specs=(P(TENSOR_AXIS), P(), P()), out_specs=P(), axis_names={TENSOR_AXIS}, check_vma=False
        )
        def through_speaker(peer: jax.Array, shard: jax.Array, argument: Any) -> Any:
            # A callback fires on every device, and the peers would each get a different answer.
            speaks = peer[0] == jnp.asarray(self._shards.speakers)[shard[0]]
            answer = jax.lax.cond(
                speaks, call, lambda *_: jax.tree.map(jnp.zeros_like, like), shard, argument
            )
            return jax.lax.psum(answer, TENSOR_AXIS)

        return through_speaker(jnp.arange(peers), shard, argument)

    def _from_python(self, policy: loop.Policy, slots: loop.Slots) -> loop.Slots:
        """All hosts must call the same programs, so all shards keep in step."""
        shards = self._shards

        def poll(report: Report) -> int:
            parts = zip(*(np.split(rows, shards.held) for rows in shards.take(report)), strict=True)
            answers = [
                self._poll(shard, Report(*part)) for shard, part in zip(shards.own, parts, strict=False)
            ]
            return max(hosts.gather(int(max(answers, default=FINISHED))))

        def fetch(_: Any) -> tuple[Reading, int]:
            readings, more = zip(
                *[self._fetch(shard) for shard in shards.own] or [self._nothing()], strict=True
            )
            rows = Reading(*map(np.concatenate, zip(*readings, strict=True)))
            return shards.place(rows), max(hosts.gather(int(max(more))))

        def repeat(unfinished: Any, step: Any, carry: Any) -> Any:
            while unfinished(carry):
                carry = step(carry)
            return carry

        read, decode = partial(self.read, policy), partial(self.decode, policy)
        return loop.play_episodes(slots, read, decode, poll, fetch, repeat)

    def _poll(self, shard: int, report: Report) -> np.int32:
        return np.int32(self._guarded(lambda: self._bridges[shard].poll(report)) or FINISHED)

    def _fetch(self, shard: int, _: Any = None) -> tuple[Reading, np.int32]:
        return self._guarded(self._bridges[shard].fetch) or self._nothing()

    def _nothing(self) -> tuple[Reading, np.int32]:
        return self.layout.empty_reading(), np.int32(0)

    def _guarded[Answer](self, ask: Callable[[], Answer]) -> Answer | None:
        """None after any error, which winds the loop down."""
        try:
            return None if self._errors else ask()
        except BaseException as error:
            # Raised through the runtime, it would lose its type and leave other devices waiting.
            self._errors.append(error)
            return None

    def _raise_any_error(self) -> None:
        if self._errors:
            raise self._errors[0]
