"""The paper's main recipe: Qwen3.5-9B, two epochs of SFT, then 100 GRPO steps on the mixed data.

docs/configuration.md lists every setting.
"""

from ml_collections import ConfigDict

from act3d_jax.runtime.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.workdir = "runs/grpo_mixed"
    return config
