"""Qwen3.5: the decoder stack, with the vision tower's features in place of image placeholders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from act3d_jax.model.architecture import LINEAR, Architecture, TextShape
from act3d_jax.model.attention import GatedAttention
from act3d_jax.model.deltanet import GatedDeltaNet
from act3d_jax.model.kernels import PLAIN, Kernels
from act3d_jax.model.layers import OffsetRMSNorm, linear, scan_layers, stacked, wide_matmul
from act3d_jax.model.remat import apply_with_remat
from act3d_jax.model.sharding import constrain
from act3d_jax.model.span import Span
from act3d_jax.model.tuning import in_compute_type, merged
from act3d_jax.model.vision import VisionTower

type Cache = list[Any]  # One entry per layer.
type Hidden = Float[Array, "batch time width"]


class Mlp(nnx.Module):
    def __init__(self, shape: TextShape, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.gate_proj = linear(shape.width, shape.mlp, ("embed", "mlp"), dtype, rngs)
        self.up_proj = linear(shape.width, shape.mlp, ("embed", "mlp"), dtype, rngs)
        self.down_proj = linear(shape.mlp, shape.width, ("mlp", "embed"), dtype, rngs)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x).astype(jnp.float32)) * self.up_proj(x))


class DecoderLayer(nnx.Module):
    def __init__(
        self, kind: str, shape: TextShape, dtype: DTypeLike, kernels: Kernels, rngs: nnx.Rngs
    ) -> None:
        self.input_layernorm = OffsetRMSNorm(shape.width, shape.eps)
        self.mixer: Any = (
            GatedDeltaNet(shape, dtype, rngs)
            if kind == LINEAR
            else GatedAttention(shape, dtype, rngs, kernels)
        )
        self.post_attention_layernorm = OffsetRMSNorm(shape.width, shape.eps)
        self.mlp = Mlp(shape, dtype, rngs)

    def __call__(self, x: Hidden, span: Span, cache: Any = None) -> tuple[Hidden, Any]:
        x = constrain(x, "batch", None, None)
        mixed, cache = self.mixer(self.input_layernorm(x), span, cache)
        x += mixed
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Qwen35(nnx.Module):
    """`layers` holds one period of the layer pattern, each entry stacked over the period's repeats."""

    def __init__(
        self,
        architecture: Architecture,
        dtype: DTypeLike = jnp.float32,
        remat: bool = True,
        kernels: Kernels = PLAIN,
        freeze_vision: bool = False,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        shape = architecture.text
        self.architecture, self.dtype, self.remat = architecture, jnp.dtype(dtype), remat
        self.kernels, self.freeze_vision = kernels, freeze_vision
        self.visual = VisionTower(architecture.vision, self.dtype, remat, rngs, kernels)
        self.embed_tokens = nnx.Embed(
            shape.vocab, shape.width, embedding_metadata={"axes": ("vocab", "embed")}, rngs=rngs
        )
        repeats = len(shape.layer_types) // shape.period
        self.layers = nnx.List(
            [
                stacked(
                    lambda rngs, kind=kind: DecoderLayer(kind, shape, self.dtype, kernels, rngs),
                    repeats,
                    rngs,
                )
                for kind in shape.layer_types[: shape.period]
            ]
        )
        self.norm = OffsetRMSNorm(shape.width, shape.eps)
        self.lm_head = nnx.data(
            None if shape.tied else linear(shape.width, shape.vocab, ("embed", "vocab"), dtype, rngs)
        )

    def embed(
        self,
        tokens: Int[Array, "batch time"],
        features: Float[Array, "batch feature width"] | None = None,
        feature_index: Int[Array, "batch time"] | None = None,
    ) -> Hidden:
        """Token embeddings, and the row's image features wherever `feature_index` is not negative."""
        x = self.embed_tokens.embedding[...][constrain(tokens, None, None)].astype(self.dtype)
        # The table's width is spread like the batch, and two small moves are what compilers do well.
        x = constrain(constrain(x, None, None, "embed"), "batch", None, None)
        if features is None or feature_index is None:
            return x
        features = constrain(features, "batch", None, None)
        placed = jnp.take_along_axis(features, feature_index.clip(0)[..., None], axis=1, mode="clip")
        return jnp.where(feature_index[..., None] >= 0, placed, x)

    def __call__(self, x: Hidden, span: Span) -> Hidden:
        """Whole episodes, packed in rows."""

        def apply_period(layers: Sequence[DecoderLayer], x: Hidden) -> Hidden:
            for layer in layers:
                x = apply_with_remat(layer, x, span) if self.remat else layer(x, span)[0]
            return x

        return self.norm(constrain(scan_layers(apply_period, list(self.layers), x), "batch", None, None))

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        weight = self.embed_tokens.embedding[...].T if self.lm_head is None else self.lm_head.kernel[...]
        flat = constrain(hidden.reshape(-1, hidden.shape[-1]), "batch", None)
        logits = constrain(wide_matmul(flat, weight.astype(self.dtype)), "batch", "vocab")
        return logits.reshape(*hidden.shape[:-1], -1)


class CachedQwen35(nnx.Module):
    """The same model with its layers unstacked, so that a decoding step slices no weights or cache."""

    def __init__(self, model: Qwen35) -> None:
        model = in_compute_type(merged(model))
        shape = model.architecture.text
        self.layers = nnx.List(
            [
                jax.tree.map(
                    lambda array, at=number // shape.period: array[at], model.layers[number % shape.period]
                )
                for number in range(len(shape.layer_types))
            ]
        )
        model.layers = nnx.List([])
        self.ends = model  # Everything before and after the layers.

    def empty_cache(self, slots: int, capacity: int) -> Cache:
        return [layer.mixer.empty_cache(slots, capacity) for layer in self.layers]

    def __call__(self, x: Hidden, span: Span, cache: Cache) -> tuple[Hidden, Cache]:
        """Continues one episode per row."""
        updated = []
        for layer, entry in zip(self.layers, cache, strict=True):
            x, entry = layer(x, span, entry)
            updated.append(entry)
        return self.ends.norm(x), updated
