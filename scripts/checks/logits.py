"""Logits on a prompt with an image: float32 against transformers, and bfloat16 against float32."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Cue
from act3d_jax.learning.startup import lay_out
from act3d_jax.model.inputs import place_tokens
from act3d_jax.model.loading import load_weights
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.span import Span
from act3d_jax.runtime.schema import Config, ModelSettings
from scripts.benchmarks.torch_presence import torch_obstacle
from scripts.checks.table import Row, attempt, bounded

FLOAT32_LIMIT, BFLOAT16_LIMIT = 1e-3, 0.05


def logit_parity(folder: Path, prompt: Cue, image: ImageGrid) -> list[Row]:
    # No loss reads the logits at an image's placeholders.
    places = np.flatnonzero(np.not_equal(prompt.tokens, image.token_id))

    def ours(settings: ModelSettings) -> np.ndarray:
        like, mesh = lay_out(Config(model=settings), folder, training=False)
        model = load_weights(folder, like, mesh)
        with jax.set_mesh(mesh):
            logits = jax.jit(_logits, static_argnums=4)
            return np.asarray(logits(model, np.array([prompt.tokens]), prompt.frame, places, image))

    with jax.default_matmul_precision("highest"):  # Accelerators would multiply float32 in fewer bits.
        exact = ours(ModelSettings(dtype="float32", kernels="plain"))

    def against_transformers(name: str) -> Row:
        if obstacle := torch_obstacle("cpu"):
            return Row(name, "skipped", obstacle)
        return _compare(name, exact, _their_logits(folder, prompt, places), FLOAT32_LIMIT)

    def against_float32(name: str) -> Row:
        return _compare(name, ours(ModelSettings(dtype="bfloat16")), exact, BFLOAT16_LIMIT)

    checks = {
        "Logits, float32 against transformers": against_transformers,
        "Logits, bfloat16 against float32": against_float32,
    }
    return [row for name, check in checks.items() for row in attempt(name, check, name)]


def _logits(
    model: Qwen35, tokens: jax.Array, frame: jax.Array, places: jax.Array, image: ImageGrid
) -> jax.Array:
    index, valid = jnp.arange(tokens.size)[None], tokens >= 0
    positions, feature_index, _ = place_tokens(tokens, index, valid, image)
    x = model.embed(tokens, model.visual(frame[None, None])[0], feature_index)
    return model.logits(model(x, Span(positions, index, valid))[0, places])


def _their_logits(folder: Path, prompt: Cue, places: np.ndarray) -> np.ndarray:
    """On the CPU, which works beside any accelerator and leaves its memory alone."""
    import torch
    from transformers import AutoImageProcessor

    from scripts.benchmarks.torch_policy import load_model

    model, tokens = load_model(folder, torch.float32), torch.tensor([prompt.tokens])
    with torch.no_grad():
        return (
            model(
                input_ids=tokens,
                mm_token_type_ids=(tokens == model.config.image_token_id).int(),
                **AutoImageProcessor.from_pretrained(folder)([np.array(prompt.frame)], return_tensors="pt"),
                logits_to_keep=torch.from_numpy(places),
                use_cache=False,
            )
            .logits[0]
            .numpy()
        )


def _compare(name: str, logits: np.ndarray, expected: np.ndarray, limit: float) -> Row:
    error = np.sqrt(np.square(logits - expected).sum(dtype=float) / np.square(expected).sum(dtype=float))
    return bounded(name, "relative error", error, limit)
