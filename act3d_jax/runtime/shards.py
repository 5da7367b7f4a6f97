"""Which host feeds which batch shard, and moving its rows onto the mesh and back."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from act3d_jax.runtime.mesh import BATCH_AXES, TENSOR_AXIS


class Shards:
    """A batch shard is a group of tensor peers. One of them speaks for it, and that one's host owns it.

    A host's arrays hold the rows of its own shards, in order. One that owns none holds a shard of blanks.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._peers = mesh.devices.reshape(-1, mesh.shape[TENSOR_AXIS])
        self.count = len(self._peers)
        # Peers may lie on several hosts, which then take turns, so that all of them render.
        taken, speakers = Counter[int](), []
        for peers in self._peers:
            speakers.append(int(np.argmin([taken[peer.process_index] for peer in peers])))
            taken[peers[speakers[-1]].process_index] += 1
        self.speakers = np.array(speakers, np.int32)
        self._speaking = self._peers[np.arange(self.count), self.speakers]
        self._owners = [device.process_index for device in self._speaking]
        self.own = [shard for shard, owner in enumerate(self._owners) if owner == jax.process_index()]
        self.held = max(1, len(self.own))
        self.by_row = NamedSharding(mesh, P(BATCH_AXES))
        self._spans_hosts = any(len({peer.process_index for peer in peers}) > 1 for peers in self._peers)
        self._from_speakers = jax.jit(lambda stack: stack.sum(0, stack.dtype), out_shardings=self.by_row)

    def share(self, count: int, run: int = 1) -> list[int]:
        """This host's part of `range(count)`, dealt out `run` numbers at a time."""
        me = jax.process_index()
        return [number for number in range(count) if self._owners[number // run % self.count] == me]

    def place(self, tree: Any) -> Any:
        """Global arrays from this host's rows. Scalars must be equal on all hosts."""
        if self.mesh.size == 1:  # Passing NumPy arrays straight to a compiled function is quicker.
            return tree
        return jax.tree.map(lambda leaf: self._place(leaf) if np.ndim(leaf) else leaf, tree)

    def take(self, tree: Any) -> Any:
        """This host's rows of arrays that are sharded `by_row`."""
        return jax.tree.map(self._take, tree)

    def _place(self, rows: np.ndarray) -> jax.Array:
        size, *rest = len(rows) // self.held, *rows.shape[1:]
        blocks = dict(zip(self.own, np.split(rows, self.held), strict=False))
        shape = (self.count * size, *rest)

        def own_block(at: Any) -> np.ndarray:
            return blocks[_start(at[0]) // size]

        if not self._spans_hosts:
            return jax.make_array_from_callback(shape, self.by_row, own_block)

        def block(at: Any) -> np.ndarray:
            peer, shard = _start(at[0]), _start(at[1]) // size
            return blocks[shard][None] if peer == self.speakers[shard] else np.zeros_like(rows[None, :size])

        # Another host's peers do not know these rows, so they bring zeros to a sum.
        spread = partial(jax.make_array_from_callback, (self._peers.shape[1], *shape))
        return self._from_speakers(spread(NamedSharding(self.mesh, P(TENSOR_AXIS, BATCH_AXES)), block))

    def _take(self, array: jax.Array) -> np.ndarray:
        blocks = {piece.device: piece.data for piece in array.addressable_shards}
        own = [np.asarray(blocks[self._speaking[shard]]) for shard in self.own]
        return np.concatenate(own or [np.zeros(array.sharding.shard_shape(array.shape), array.dtype)])


def _start(span: slice) -> int:
    return span.start or 0
