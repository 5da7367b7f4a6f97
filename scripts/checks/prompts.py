"""The prompts on which logits are compared."""

from pathlib import Path

import numpy as np

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Cue
from act3d_jax.rollout.arena import make_chat
from act3d_jax.runtime.schema import Config
from scripts.benchmarks.workload import Workload


def scripted_prompt(workload: Workload) -> tuple[Cue, ImageGrid]:
    """For a random model, which has no tokenizer."""
    return _with_picture(workload.episodes[0].turns[0].cue, workload.image)


def chat_prompt(config: Config, folder: Path) -> tuple[Cue, ImageGrid]:
    chat = make_chat(config, folder)
    return _with_picture(chat.opening("Which colour is in the top left corner?"), chat.image)


def _with_picture(tokens: tuple[int, ...], image: ImageGrid) -> tuple[Cue, ImageGrid]:
    """Coloured squares that straddle patches. They are not rendered, so a fault in GL cannot show here."""
    side, (height, width, _) = image.cell * 5 // 4, image.frame_shape
    colours = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Cue(tokens, colours[np.arange(height)[:, None] // side, np.arange(width) // side], 0), image
