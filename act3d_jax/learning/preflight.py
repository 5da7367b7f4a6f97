"""Checks that take seconds, for faults that would otherwise show once the weights have loaded."""

import logging
import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from threading import Timer
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Cue, Play
from act3d_jax.episode.records import Question
from act3d_jax.episode.rules import Episode
from act3d_jax.errors import Act3dError, SharedError
from act3d_jax.model.architecture import FULL, Architecture
from act3d_jax.model.blueprint import abstract_model
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.sharding import placed
from act3d_jax.rollout.arena import Arena
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime import hosts
from act3d_jax.runtime.files import read_if_present, write_atomically
from act3d_jax.runtime.mesh import TENSOR_AXIS
from act3d_jax.runtime.schema import ModelSettings
from act3d_jax.runtime.shards import Shards

ROLLOUT_SECONDS = 120
_WAY_OUT = "If host callbacks fail on these devices, set rollout.driver=host."

logger = logging.getLogger(__name__)


def check_shared(folder: epath.Path, flag: str) -> None:
    """Checkpoints and saved frames need every host to write where host 0 reads."""
    token = hosts.gather(uuid.uuid4().hex)[0]
    probes = [folder / f".probe-{token}-{host}" for host in range(jax.process_count())]

    def find_probes() -> None:
        if missing := [host for host, probe in enumerate(probes) if read_if_present(probe) is None]:
            raise Act3dError(
                f"Host {missing[0]} sees another {folder} than host 0. Give {flag} a gs:// address, "
                "or a folder on a shared disk."
            )

    hosts.together(lambda: write_atomically(probes[jax.process_index()], b""))
    try:
        hosts.on_first(find_probes)
    finally:
        probes[jax.process_index()].unlink(missing_ok=True)


def check_rendering(arena: Arena, question: Question) -> None:
    pool, prompts = arena.environment.pool, arena.environment.prompts

    def render() -> None:
        episode = Episode(question, pool.bounds(question.mesh_path).result(), prompts, max_moves=0)
        pool.view(question.mesh_path, episode.cameras[0]).result()

    hosts.together(render)


def check_rollout(architecture: Architecture, mesh: Mesh, driver: Any) -> None:
    """Two turns on every batch shard, with a tiny model that the tensor axis splits like the real one."""
    heads, shards = mesh.shape[TENSOR_AXIS], Shards(mesh)
    text = replace(architecture.text, vocab=8 * heads, width=8, mlp=8 * heads, layer_types=(FULL,))
    text = replace(text, heads=heads, kv_heads=heads, head_size=8, rotary_size=2)
    vision = replace(architecture.vision, depth=1, width=8, mlp=8, heads=1, out_width=8, position_side=2)
    like = abstract_model(Architecture(text, vision), ModelSettings(dtype="float32", kernels="plain"))
    image = ImageGrid(token_id=0, rows=1, columns=1, cell=vision.patch * vision.merge)
    layout = LoopLayout(1, capacity=16, poll_tokens=2, piece_tokens=2, read_rows=1, image=image, stop_ids=())

    def zeros(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(
            leaf.shape, leaf.sharding, np.zeros(leaf.shape, leaf.dtype).__getitem__
        )

    def play() -> Play[None]:
        for _ in range(2):
            yield Cue((1, image.token_id), np.zeros(image.frame_shape, np.uint8), limit=3)

    ended = {}
    with _deadline(ROLLOUT_SECONDS):
        try:
            Sampler(like, layout, mesh, driver).run(
                jax.tree.map(zeros, placed(like, mesh)),
                Distribution(np.float32(1), np.arange(text.vocab) != image.token_id),
                jax.random.key(0),
                {number: play() for number in shards.share(shards.count)},
                ended.__setitem__,
            )
        except (RuntimeError, ValueError) as error:
            raise Act3dError(f"A tiny rollout failed: {str(error)[:500]}\n{_WAY_OUT}") from error
    if len(hosts.merge(ended)) != shards.count:
        raise SharedError(f"A tiny rollout lost some of its episodes. {_WAY_OUT}")


@contextmanager
def _deadline(seconds: float) -> Generator[None]:
    def give_up() -> None:
        logger.error("Error: A tiny rollout did not end within %g s. %s", seconds, _WAY_OUT)
        os._exit(1)  # Nothing can interrupt a program that hangs on a device.

    timer = Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
