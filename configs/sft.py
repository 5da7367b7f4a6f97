"""The paper's first stage alone: two epochs of SFT on the mixed teacher trajectories."""

from ml_collections import ConfigDict

from act3d_jax.runtime.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.workdir = "runs/sft"
    config.grpo.steps = 0
    return config
