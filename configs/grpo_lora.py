"""The paper's main recipe on one 80 GB GPU: the 9B stays frozen, and LoRA adapters train."""

from ml_collections import ConfigDict

from act3d_jax.runtime.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.workdir = "runs/grpo_lora"
    config.lora.rank = 16
    # Ten times the paper's, the usual step up for adapters. Not tuned on this task.
    config.sft.learning_rate = 1e-4
    config.grpo.learning_rate = 2e-5
    return config
