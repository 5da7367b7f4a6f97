"""The paper's recipe with ScanQA as the only training data, in both stages."""

from ml_collections import ConfigDict

from act3d_jax.runtime.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.workdir = "runs/grpo_scanqa"
    config.data.source = "scanqa"
    return config
