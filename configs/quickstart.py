"""The whole recipe in minutes on a CPU, with no download: a tiny model learns to search procedural rooms."""

from ml_collections import ConfigDict

from act3d_jax.runtime.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.workdir = "runs/quickstart"
    config.data.root = ""  # The rooms go into the workdir.
    config.procedural.rooms = 1500
    config.judge.kind = "rule"

    config.model.path = ""  # A tiny model of the same architecture, from scratch.
    config.model.dtype = "float32"
    config.model.remat = False

    config.env.update(width=64, height=48, max_moves=6, context=288, prompt_tokens=96, answer_tokens=6)
    config.prompts.update(
        system="Look around the room, then answer.", question="$question", observation="$action"
    )

    config.sft.update(steps=1200, batch=16, learning_rate=4e-3, warmup_steps=50, decay_steps=1200, beta2=0.98)
    config.grpo.update(steps=60, prompts=16, learning_rate=2e-4, warmup_steps=8, decay_steps=300, beta2=0.98)

    config.grpo.validate_every = 0

    config.rollout.update(slots=64, poll_tokens=16)
    config.packing.update(row_tokens=288, rows=2)
    config.checkpoint.every = 250
    return config
