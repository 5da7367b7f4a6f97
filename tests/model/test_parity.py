"""The port against transformers' Qwen3.5."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from act3d_jax.episode.images import ImageGrid
from act3d_jax.model.inputs import place_tokens
from act3d_jax.model.layers import OffsetRMSNorm
from act3d_jax.model.span import Span
from tests.support import models
from tests.support.models import END, PAD, START, random_frame, random_text, relative_error
from tests.support.ours import assert_gradients_match, load

GRIDS = [ImageGrid(PAD, rows, columns, 8) for rows, columns in ((2, 5), (4, 3), (1, 2))]
RELEASED_PATTERN = (["linear_attention"] * 3 + ["full_attention"]) * 2


def mixed_episode():
    """Images of three shapes between texts; 131 tokens, which is no whole number of chunks."""
    rng = np.random.default_rng(0)
    pieces = [
        [*random_text(rng, 9), START, *[PAD] * grid.tokens, END, *random_text(rng, 25)] for grid in GRIDS
    ]
    pieces[-1].pop()
    positions, first = [], 0
    for piece, grid in zip(pieces, GRIDS, strict=True):
        tokens = np.array([piece])
        placed, _, advance = place_tokens(tokens, np.arange(len(piece))[None], tokens >= 0, grid)
        positions.append(placed + first)
        first += advance[0]
    frames = [random_frame(rng, grid.frame_shape) for grid in GRIDS]
    return np.concatenate(pieces)[None], np.concatenate(positions, axis=1), frames


def embed(model, tokens, positions, frames):
    features = jnp.concatenate([model.visual(frame[None, None])[0] for frame in frames], axis=1)
    x = model.embed(tokens, features, np.where(tokens == PAD, np.cumsum(tokens == PAD) - 1, -1))
    return x, Span(positions, np.arange(tokens.size)[None], tokens >= 0)


@pytest.mark.parametrize(
    ("tied", "text"),
    [(False, {"num_hidden_layers": 8, "layer_types": RELEASED_PATTERN}), (True, {})],
    ids=["untied", "tied"],
)
def test_logits_and_gradients_match_transformers(tmp_path, tied, text):
    folder = models.write_random_model(tmp_path / "model", tied, **text)
    tokens, positions, frames = mixed_episode()
    probe = np.random.default_rng(1).normal(size=(tokens.size, models.VOCAB)).astype(np.float32)

    def loss(model):
        logits = model.logits(model(*embed(model, tokens, positions, frames)))[0]
        return jnp.sum(logits * probe), logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(load(folder))

    reference = models.load_reference(folder)
    expected = reference(
        **models.reference_inputs(reference, folder, tokens[0], frames), use_cache=False
    ).logits[0]
    (expected * torch.from_numpy(probe)).sum().backward()
    assert relative_error(logits, expected.detach()) < 1e-4
    assert_gradients_match(gradient, reference, tmp_path)


def test_pitfall_5_every_layer_matches_with_random_norm_weights(random_model):
    tokens, positions, frames = mixed_episode()
    reference, expected = models.load_reference(random_model), []
    for layer in reference.model.language_model.layers:
        layer.register_forward_hook(lambda module, inputs, output: expected.append(output.detach()))
    reference(**models.reference_inputs(reference, random_model, tokens[0], frames), use_cache=False)

    @jax.jit
    def layer_outputs(model):
        x, span = embed(model, tokens, positions, frames)
        layers = [jax.tree.map(lambda a, n=n: a[n // 2], model.layers[n % 2]) for n in range(4)]
        return [x := layer(x, span)[0] for layer in layers]

    for ours, theirs in zip(layer_outputs(load(random_model)), expected, strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_pitfall_5_a_small_norm_offset_survives_bfloat16():
    norm = OffsetRMSNorm(4096, 0.0)
    x = jax.random.normal(jax.random.key(0), (4096,), jnp.bfloat16)
    norm.weight[...] = jnp.full(4096, 1e-3)  # In bfloat16, one plus this is one.
    exact = np.float64(x) / np.sqrt(np.mean(np.float64(x) ** 2)) * 1.001
    assert np.mean(norm(x) == exact.astype(jnp.bfloat16)) > 0.99


def test_pitfall_6_positions_match_transformers(random_model):
    tokens, positions, frames = mixed_episode()
    reference = models.load_reference(random_model)
    inputs = models.reference_inputs(reference, random_model, tokens[0], frames)
    del inputs["pixel_values"]
    expected, _ = reference.model.get_rope_index(**inputs)
    np.testing.assert_array_equal(positions, expected.permute(1, 2, 0))
