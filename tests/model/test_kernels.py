"""The TPU's kernels in interpret mode, our use of cuDNN on a stand-in, and every kernel's lowering."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from act3d_jax.model.attention import GatedAttention
from act3d_jax.model.kernels import PLAIN, Kernels, choose_kernels, cudnn, plain, splash
from act3d_jax.model.kernels.arrays import CACHE_PAGE
from act3d_jax.model.published import published_architecture
from act3d_jax.model.sharding import DECODING, placed, shardings
from act3d_jax.model.vision import VisionAttention
from act3d_jax.runtime.mesh import BATCH_AXES, make_mesh
from scripts.checks import attention_cases as cases
from tests.support.lowering import KINDS, lowered_text, lowering_for

TPU = Kernels("splash", "paged", "splash", interpret=True)
GPU = Kernels("cuDNN", "cuDNN", "cuDNN")
NINE_B, CONTEXT = published_architecture("9B"), 24_576
SMALL = replace(NINE_B.text, width=32, heads=4, kv_heads=2, head_size=128)
both = pytest.mark.parametrize("kernels", [PLAIN, TPU], ids=["plain", "TPU"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(splash, "TEXT_BLOCK", 128)
    monkeypatch.setattr(splash, "VISION_BLOCK", 128)
    monkeypatch.setattr(plain, "QUERY_BLOCK", 128)


@both
def test_packed_episodes_and_their_gradients_match_the_formula(kernels, small_blocks):
    # Episodes that cross blocks, start on a block's edge or just before it, and let whole blocks be skipped.
    span = cases.packed_span([[127, 1, 200, 130], [256, 3, 241], [500], []], 500)
    assert cases.packed(kernels, (2, 2, 256), jnp.float32, span).error() < 1e-5


@both
def test_vision_and_its_gradients_match_the_formula(kernels, small_blocks):
    assert cases.vision(kernels, (2, 200, 2, 72), jnp.float32).error() < 1e-5


@both
def test_decoding_matches_the_formula(kernels):
    span = cases.decoding_span([1, CACHE_PAGE, 0, CACHE_PAGE + 1, 2 * CACHE_PAGE])
    assert cases.decoding(kernels, (2, 4, 256), jnp.bfloat16, span, 2 * CACHE_PAGE).error() < 5e-3


def stand_in(q, k, v, bias, q_lengths, kv_lengths, q_offsets, kv_offsets, *_, scale, mask_type, **__):
    """cuDNN's contract: the function of q, k and v, and the tokens whose memory it writes."""

    def sequences(x, lengths, offsets):
        rows, time, heads, size = x.shape
        lengths = lengths.ravel() if lengths.size else jnp.full(rows, time)
        starts = (
            offsets.ravel()[: lengths.size] // (heads * size) if offsets.size else jnp.arange(rows) * time
        )
        place = jnp.arange(rows * time)[:, None] - starts
        inside = (place >= 0) & (place < lengths)
        return jnp.where(inside.any(1), inside.argmax(1), -1), (place * inside).sum(1)

    q_in, q_at = sequences(q, q_lengths, q_offsets)
    k_in, k_at = sequences(k, kv_lengths, kv_offsets)
    visible = (q_in[:, None] == k_in) & ((k_at <= q_at[:, None]) | ("CAUSAL" not in mask_type.name))

    def attend(*parts):
        flat = (x.reshape(-1, *x.shape[2:]).astype(jnp.float32) for x in parts)
        return jax.nn.dot_product_attention(*flat, mask=visible, scale=scale).reshape(q.shape).astype(q.dtype)

    return attend, lambda x: jnp.where((q_in >= 0).reshape(*q.shape[:2], 1, 1), x, jnp.nan)


@pytest.fixture
def without_a_gpu(monkeypatch):
    """Replaces only the two calls into the library, so JAX's handling of offsets and gradients still runs."""

    def forward(q, k, v, *rest, is_training, **options):
        attend, written = stand_in(q, k, v, *rest, **options)
        statistics = jnp.zeros((rest[1].size or len(q), q.shape[2], q.shape[1]))
        return [written(attend(q, k, v)), statistics][: 1 + is_training]

    def backward(q, k, v, *rest, **options):
        attend, written = stand_in(q, k, v, *rest, **options)
        return list(map(written, jax.vjp(attend, q, k, v)[1](rest[-1])))

    for name, call in ("fwd", forward), ("bwd", backward):
        monkeypatch.setattr(cudnn.fused, f"_dot_product_attention_{name}_p", SimpleNamespace(bind=call))
    with lowering_for("cuda"):
        yield


def test_cudnn_is_told_every_episode_and_its_unwritten_memory_is_not_used(without_a_gpu):
    span = cases.packed_span([[20, 1, 9], [], [2] * (2 * cudnn.EPISODES_PER_CALL + 1), [41]], 41)
    assert cases.packed(GPU, (2, 2, 64), jnp.bfloat16, span).error() < 0.01


def test_cudnn_is_told_each_slots_length_and_each_frame(without_a_gpu):
    assert (
        cases.decoding(GPU, (2, 4, 64), jnp.bfloat16, cases.decoding_span([1, 0, 9, 16]), 16).error() < 0.01
    )
    assert cases.vision(GPU, (2, 12, 2, 72), jnp.bfloat16).error() < 0.01


def assert_close(ours, expected, tolerance):
    for got, wanted in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        got, wanted = np.float32(got), np.float32(wanted)
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)


def text_gradient(layer, x, span):
    def loss(layer, x):
        return jnp.sum(jnp.sin(layer(x, span, None)[0]) * span.valid[..., None])

    return jax.grad(loss, (0, 1))(layer, x)


def vision_gradient(layer, x):
    angles = jnp.ones((x.shape[2], x.shape[3] // layer.heads // 2))
    return jax.grad(lambda layer, x: jnp.sum(jnp.sin(layer(x, angles))), 1)(layer, x)


def decode_as_in_a_rollout(layer, x, span, cache):
    """Manual over the batch axes, with the tensor axis left to the compiler."""
    rows = P(BATCH_AXES)
    return jax.shard_map(
        lambda layer, *rest: layer(*rest),
        in_specs=(P(), rows, rows, rows),
        out_specs=rows,
        axis_names=set(BATCH_AXES),
        check_vma=False,
    )(layer, x, span, cache)


def on_mesh(function, layer, *arguments, **rules):
    with jax.set_mesh(mesh := make_mesh(2, 2, jax.devices()[:4])):
        return jax.jit(function)(jax.device_put(layer, shardings(layer, mesh, **rules)), *arguments)


def test_splash_on_a_mesh_trains_the_layer_as_one_plain_device_does():
    ours, expected = (GatedAttention(SMALL, jnp.float32, nnx.Rngs(0), kernels) for kernels in (TPU, PLAIN))
    inputs = jax.random.normal(jax.random.key(1), (2, 100, 32)), cases.packed_span([[30, 50], [100]], 100)
    assert_close(on_mesh(text_gradient, ours, *inputs), jax.jit(text_gradient)(expected, *inputs), 1e-4)


def test_splash_on_a_mesh_sees_as_one_plain_device_does():
    shape = replace(NINE_B.vision, width=144, heads=2)
    ours, expected = (VisionAttention(shape, jnp.float32, nnx.Rngs(0), kernels) for kernels in (TPU, PLAIN))
    x = jax.random.normal(jax.random.key(1), (2, 2, 24, 144))
    assert_close(on_mesh(vision_gradient, ours, x), jax.jit(vision_gradient)(expected, x), 1e-4)


def test_paged_decoding_in_a_rollouts_shard_map_matches_one_plain_device():
    ours, expected = (GatedAttention(SMALL, jnp.bfloat16, nnx.Rngs(0), kernels) for kernels in (TPU, PLAIN))
    rng = np.random.default_rng(0)
    cache = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), ours.empty_cache(4, 600))
    inputs = rng.normal(size=(4, 1, 32)).astype(jnp.bfloat16), cases.decoding_span([2, 600, 40, 513]), cache
    decoded = on_mesh(decode_as_in_a_rollout, ours, *inputs, rules=DECODING)
    assert_close(decoded, jax.jit(GatedAttention.__call__)(expected, *inputs), 1e-2)


@pytest.mark.parametrize(
    ("platform", "kind", "dtype", "expected"),
    [
        ("cpu", "cpu", "bfloat16", "plain plain plain"),
        ("tpu", "TPU v6 lite", "bfloat16", "splash paged splash"),
        ("tpu", "TPU v4", "float32", "splash plain splash"),
        ("tpu", "TPU v3", "bfloat16", "plain plain plain"),
        ("gpu", "NVIDIA H100 80GB HBM3", "bfloat16", "cuDNN cuDNN cuDNN"),
        ("gpu", "NVIDIA H200", "float32", "plain plain plain"),
        ("gpu", "NVIDIA B200", "bfloat16", "plain cuDNN cuDNN"),
        ("gpu", "NVIDIA A100-SXM4-80GB", "bfloat16", "plain plain cuDNN"),
        ("gpu", "Tesla V100-SXM2-16GB", "bfloat16", "plain plain plain"),
    ],
)
def test_the_9b_gets_the_kernels_that_its_device_has(platform, kind, dtype, expected):
    chosen = choose_kernels(platform, NINE_B, dtype, kind)
    assert str(chosen) == "{} for training, {} for decoding, {} for vision".format(*expected.split())


@pytest.mark.parametrize("platform", KINDS)
def test_small_heads_stay_plain(platform):
    small = replace(NINE_B, text=replace(SMALL, head_size=32), vision=replace(NINE_B.vision, width=256))
    chosen = choose_kernels(KINDS[platform][0], small, "bfloat16", KINDS[platform][1])
    assert {chosen.training, chosen.decoding, chosen.vision} == {"plain"}


def largest_array(text):
    return max(
        math.prod(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<((?:\d+x)+)", text)
    )


def lowered_layer(platform, function, build, *inputs):
    with jax.set_mesh(mesh := make_mesh(2, 2, jax.devices()[:4])):
        return lowered_text(platform, function, placed(jax.eval_shape(build), mesh), *inputs)


@pytest.mark.parametrize(("platform", "call"), [("tpu", "@tpu_custom_call"), ("cuda", "__cudnn$fmha")])
def test_the_9bs_kernels_lower_without_a_square_of_scores(platform, call):
    kernels = choose_kernels(KINDS[platform][0], NINE_B, "bfloat16", KINDS[platform][1])

    def text():
        return GatedAttention(NINE_B.text, jnp.bfloat16, nnx.Rngs(0), kernels)

    def vision():
        return VisionAttention(NINE_B.vision, jnp.bfloat16, nnx.Rngs(0), kernels)

    def inputs(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    span = cases.packed_span([[CONTEXT]] * 2, CONTEXT)
    training = lowered_layer(platform, text_gradient, text, inputs(2, CONTEXT, 4096), span)
    assert call in training
    assert largest_array(training) < CONTEXT**2

    seeing = lowered_layer(platform, vision_gradient, vision, inputs(2, 1, 1200, 1152))
    assert call in seeing
    assert "1200x1200" not in seeing

    cache = jax.eval_shape(lambda: text().empty_cache(2, CONTEXT))
    step = inputs(2, 1, 4096), cases.decoding_span([5, CONTEXT]), cache
    assert call in lowered_layer(platform, decode_as_in_a_rollout, text, *step)


def test_plain_attention_builds_no_square_of_scores_either():
    span = cases.packed_span([[CONTEXT]], CONTEXT)
    layer = GatedAttention(SMALL, jnp.float32, nnx.Rngs(0))
    assert (
        largest_array(lowered_text("cuda", text_gradient, layer, jnp.zeros((1, CONTEXT, 32)), span))
        < CONTEXT**2
    )
