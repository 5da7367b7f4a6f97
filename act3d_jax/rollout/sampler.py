"""Compiles the rollout loop over the mesh, and joins each batch shard to its bridge by host callbacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from act3d_jax.episode.play import Play
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import CachedQwen35, Qwen35
from act3d_jax.model.sharding import DECODING, shardings
from act3d_jax.rollout.bridge import Bridge
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.loop import play_episodes
from act3d_jax.rollout.messages import FINISHED, Reading, Report
from act3d_jax.runtime.mesh import BATCH_AXES, TENSOR_AXIS, batch_shards


class RolloutCost(NamedTuple):
    slot_steps: int  # Decoding steps times slots: the most tokens that could have been sampled.
    waited_seconds: float  # For frames, averaged over shards.


class Sampler:
    """Compiles once, whatever the number of episodes, their limits or the temperature."""

    def __init__(self, layout: LoopLayout, mesh: Mesh) -> None:
        self.layout, self._mesh = layout, mesh
        self._bridges: list[Bridge] = []
        self._errors: list[BaseException] = []
        self._for_decoding = jax.jit(self._lay_out)
        self._rollout = jax.jit(self._on_every_shard)

    def run[Result](
        self,
        model: Qwen35,
        distribution: Distribution,
        key: jax.Array,
        plays: Sequence[Play[Result]],
        finish: Callable[[int, Result], None],
    ) -> RolloutCost:
        """Plays every episode, and calls `finish` with its number and result as soon as it ends."""
        shards, lock = batch_shards(self._mesh), threading.Lock()

        def finish_alone(number: int, result: Result) -> None:
            with lock:
                finish(number, result)

        self._errors = []
        self._bridges = [
            Bridge(self.layout, islice(enumerate(plays), shard, None, shards), finish_alone)
            for shard in range(shards)
        ]
        try:
            with jax.set_mesh(self._mesh):
                steps = np.asarray(self._rollout(self._for_decoding(model), distribution, key))
        except BaseException as error:
            self._errors.append(error)  # After Ctrl-C, this ends the loop that is still running.
            raise
        if self._errors:
            raise self._errors[0]
        waited = sum(bridge.waited_seconds for bridge in self._bridges) / shards
        return RolloutCost(int(steps.sum()) * self.layout.slots, waited)

    def _lay_out(self, model: Qwen35) -> CachedQwen35:
        cached = CachedQwen35(model)
        return jax.lax.with_sharding_constraint(cached, shardings(cached, self._mesh, DECODING))

    def _on_every_shard(self, model: CachedQwen35, distribution: Distribution, key: jax.Array) -> jax.Array:
        # Each batch shard runs its own loop, and the compiler lays out the tensor axis.
        manual = set(BATCH_AXES) if self._mesh.shape[TENSOR_AXIS] > 1 else set(self._mesh.axis_names)

        @jax.shard_map(
            in_specs=(P(), P(), P(), P(BATCH_AXES)),
            out_specs=P(BATCH_AXES),
            axis_names=manual,
            check_vma=False,
        )
        def on_shard(
            model: CachedQwen35, distribution: Distribution, key: jax.Array, shard: jax.Array
        ) -> Any:
            poll = partial(self._call_host, self._poll, np.int32(FINISHED), shard)
            fetch = partial(self._call_host, self._fetch, self.layout.empty_reading(), shard)
            return play_episodes(model, distribution, key, self.layout, poll, fetch)[None]

        return on_shard(model, distribution, key, jnp.arange(batch_shards(self._mesh)))

    def _call_host(
        self, callback: Callable[[Bridge, Any], Any], stop: Any, shard: jax.Array, argument: Any
    ) -> Any:
        """Calls once per batch shard. After any error the answer is `stop`, which winds the loop down."""

        def guarded(shard: Any, argument: Any) -> Any:
            try:
                if not self._errors:
                    return callback(self._bridges[np.asarray(shard)[0]], jax.tree.map(np.asarray, argument))
            except BaseException as error:
                # Raised through the runtime, it would lose its type and leave tensor peers waiting.
                self._errors.append(error)
            return stop

        call = partial(io_callback, guarded, jax.eval_shape(lambda: stop))
        peers = self._mesh.shape[TENSOR_AXIS]
        if peers == 1:
            return call(shard, argument)

        @jax.shard_map(
            in_specs=(P(TENSOR_AXIS), P(), P()), out_specs=P(), axis_names={TENSOR_AXIS}, check_vma=False
        )
        def through_first_peer(peer: jax.Array, shard: jax.Array, argument: Any) -> Any:
            # A callback fires on every device, and the peers would each get a different answer.
            answer = jax.lax.cond(
                peer[0] == 0, call, lambda *_: jax.tree.map(jnp.zeros_like, stop), shard, argument
            )
            return jax.lax.psum(answer, TENSOR_AXIS)

        return through_first_peer(jnp.arange(peers), shard, argument)

    @staticmethod
    def _poll(bridge: Bridge, report: Report) -> np.int32:
        return np.int32(bridge.poll(report))

    @staticmethod
    def _fetch(bridge: Bridge, _: Any) -> Reading:
        return bridge.fetch()
