"""A run's memory on hardware that may only be named: its phases, compiled for the nearest devices at hand."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
from jax.sharding import Mesh

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import observation_tokens
from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.learning.planning import Phase, Planner
from act3d_jax.learning.scratch_model import write_scratch_model
from act3d_jax.model.architecture import Architecture
from act3d_jax.model.blueprint import abstract_model, choose_mesh
from act3d_jax.model.kernels import Kernels
from act3d_jax.model.published import PREPROCESSOR, PUBLISHED, published_architecture
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import make_chat, make_prompts
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.topology import Devices
from act3d_jax.world.camera import Lens

OBSERVATION_TEXT = 73  # Tokens beside the frame, with the published tokenizer and the built-in prompts.
# The first pass lets a CPU run all of a period's recomputations at once, which no accelerator does.
_LIKE_AN_ACCELERATOR = {"xla_disable_hlo_passes": "cse_barrier_expander"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    hardware: Hardware
    mesh: Mesh
    kernels: Kernels
    phases: list[Phase]
    estimated: bool

    @property
    def fits(self) -> bool:
        return all(phase.fits(self.hardware.memory) for phase in self.phases)


def forecast(config: Config, hardware: Hardware, devices: Devices) -> Forecast:
    if devices.described:  # Callbacks need live devices. The other driver has the same loop body.
        config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"driver": "host"})})
    architecture, image, observation = model_facts(config)
    like = abstract_model(architecture, config.model, config.lora, hardware)
    mesh = choose_mesh(config.mesh, like, hardware, devices.all)
    phases = Planner(config, like, image, observation, mesh, hardware.memory).phases()
    result = Forecast(
        hardware, mesh, like.kernels, phases, estimated=devices.all[0].platform != hardware.platform
    )
    if result.fits:  # Otherwise temporaries could only make it worse.
        logger.info("Compiling the programs of %d phases.", len(phases))
        with ThreadPoolExecutor(4) as threads:
            jobs = []
            for phase in phases:
                model = _stand_in(like, config, hardware, phase) if result.estimated else like
                options = _LIKE_AN_ACCELERATOR if result.estimated else {}
                jobs.append(
                    [threads.submit(_temporaries, traced.lower(), options) for traced in phase.trace(model)]
                )
            for phase, programs in zip(phases, jobs, strict=True):
                sizes = [size for program in programs if (size := program.result()) is not None]
                phase.refused = len(sizes) < len(programs)
                phase.temporaries = None if phase.refused else max(sizes)
    return result


def model_facts(config: Config) -> tuple[Architecture, ImageGrid, int]:
    """The architecture, a frame's tokens and an observation's length. A published model needs no download."""
    if size := PUBLISHED.get(config.model.path):
        image = ImageGrid.fit(Lens(config.env.width, config.env.height), PREPROCESSOR, token_id=2)
        return published_architecture(size), image, image.tokens + OBSERVATION_TEXT
    with TemporaryDirectory() as scratch:
        if config.model.path:
            files = Checkpoint.find(config.model.path, config.data.cache, weights=False).files
        else:
            write_scratch_model(files := Path(scratch) / "model", config.seed, make_prompts(config))
        chat = make_chat(config, files)
        return Architecture.read(files), chat.image, observation_tokens(chat, make_prompts(config))


def _stand_in(like: Qwen35, config: Config, hardware: Hardware, phase: Phase) -> Qwen35:
    """A model whose program takes about as much memory on a CPU as the real one does on its accelerator."""
    architecture, real = like.architecture, like.kernels
    if phase.episodes is not None:
        # A rollout's temporaries do not grow with depth, but a CPU's copies of the weights would.
        period = architecture.text.layer_types[: architecture.text.period]
        architecture = replace(architecture, text=replace(architecture.text, layer_types=period))
    # Emulated splash attention keeps as little as any fused kernel.
    training, vision = ("plain" if kernel == "plain" else "splash" for kernel in (real.training, real.vision))
    kernels = Kernels(training, "plain", vision, real.cache_block, interpret=True)
    # A CPU holds float16 as it is, but bfloat16 arrays as float32 too.
    settings = config.model.model_copy(update={"dtype": "float16" if like.dtype.itemsize == 2 else "float32"})
    return abstract_model(architecture, settings, config.lora, hardware, kernels)


def _temporaries(lowered: Any, options: dict[str, Any]) -> int | None:
    try:
        memory = lowered.compile(options).memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # A TPU's compiler refuses a program that cannot fit, instead of measuring it.
        logger.warning("%s", str(error)[:1500])
        return None
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
