"""What a command settles before it loads weights: where they are, and how they lie on the devices."""

import logging
from pathlib import Path

from jax.sharding import Mesh

from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.learning.scratch_model import write_scratch_model
from act3d_jax.model.architecture import Architecture
from act3d_jax.model.blueprint import abstract_model, choose_mesh, for_inference
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import make_prompts
from act3d_jax.runtime import hosts
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.mesh import describe
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.workdir import STAGES, Workdir

logger = logging.getLogger(__name__)


def find_base(config: Config, run: Workdir, weights: bool) -> Checkpoint:
    """The run's first weights. Once it has saved a step, it holds all that it needs of them."""
    if hosts.on_first(lambda: run.last_checkpoint(*STAGES) is not None):
        name = str(run.path)
    elif not (name := config.model.path):
        name = str(run.path / f"data/model-seed{config.seed}")
        if not weights:  # The first time of asking.
            hosts.on_first(lambda: write_scratch_model(name, config.seed, make_prompts(config)))
    return hosts.together(lambda: Checkpoint.find(name, config.data.cache, weights))


def lay_out(config: Config, model_files: Path, training: bool) -> tuple[Qwen35, Mesh]:
    hardware = Hardware.present()
    like = abstract_model(Architecture.read(model_files), config.model, config.lora, hardware)
    mesh = choose_mesh(config.mesh, like, hardware)
    logger.info("%s as %s, in %s. Attention: %s.", hardware, describe(mesh), like.dtype, like.kernels)
    return like if training else for_inference(like), mesh
