"""The recipe's hours, projected from one scripted GRPO step with the given model."""

from pathlib import Path

import jax

from act3d_jax.learning.startup import lay_out
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.mesh import batch_shards
from act3d_jax.runtime.schema import Config
from scripts.benchmarks.ours import Ours
from scripts.benchmarks.sizes import Size
from scripts.benchmarks.workload import make_workload
from scripts.checks.table import Row

GROUPS_PER_SHARD, LORA_RANK = 4, 16
SFT_STEPS = 600  # Where the authors export. The recipe's two epochs depend on the size of the data.
# Float32 weights, gradients and two moments, and a bfloat16 reference. Activations need the rest.
BYTES_PER_WEIGHT, WEIGHTS_SHARE = 18, 0.6


def project_hours(folder: Path, size: Size, scratch: Path) -> list[Row]:
    recipe, hardware = Config(), Hardware.present()
    like, mesh = lay_out(recipe, folder, training=True)
    needed = BYTES_PER_WEIGHT * sum(leaf.size for leaf in jax.tree.leaves(like)) / hardware.count
    rank = LORA_RANK if hardware.memory and needed > WEIGHTS_SHARE * hardware.memory else 0
    workload = make_workload(scratch, size, GROUPS_PER_SHARD * batch_shards(mesh), model=folder)
    # Rows of one length compile once.
    ours = Ours(workload, "bfloat16", lora={"rank": rank}, packing={"row_tokens": recipe.grpo_context})
    ours.warm_up()
    step, count = ours.step(), len(workload.episodes)

    tokens = sum(episode.tokens for episode in workload.episodes) // count
    hours = project(step, count, recipe)
    timed = f"rollout {step['rollout']:.3g} s, update {step['update']:.3g} s"
    stages = (
        f"{SFT_STEPS} SFT steps {hours['sft']:.1f} h, {recipe.grpo.steps} GRPO steps {hours['grpo']:.1f} h"
    )
    tuned = f"LoRA of rank {rank}" if rank else "all weights"
    return [
        Row(f"GRPO step, {tuned}", "measured", f"{timed} for {count} episodes of {tokens:,} tokens"),
        Row("The recipe at those rates", "projected", stages),
    ]


def project(step: dict[str, float], episodes: int, recipe: Config) -> dict[str, float]:
    """Hours by stage, if every episode costs what a timed one did. SFT neither samples nor scores."""
    grpo = recipe.grpo
    seconds = {
        "sft": SFT_STEPS * recipe.sft.batch * (step["update"] - step["scoring_in_update"]),
        "grpo": (grpo.steps or 0) * grpo.prompts * grpo.group * (step["rollout"] + step["update"]),
    }
    return {stage: total / episodes / 3600 for stage, total in seconds.items()}
