"""The vision tower: from uint8 frames to the embeddings that replace image placeholders."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from act3d_jax.model.architecture import VisionShape
from act3d_jax.model.kernels import PLAIN, Kernels
from act3d_jax.model.kernels.attend import attend_patches
from act3d_jax.model.layers import linear, map_used_chunks, rotate, scan_layers, stacked
from act3d_jax.model.lora import flat_dot
from act3d_jax.model.sharding import constrain

CHUNK_PATCHES = 2048  # Frames of a row are encoded in chunks of about this size, and unused chunks skipped.


def _layer_norm(width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-6, dtype=dtype, use_fast_variance=False, rngs=rngs)


class VisionAttention(nnx.Module):
    def __init__(self, shape: VisionShape, dtype: DTypeLike, rngs: nnx.Rngs, kernels: Kernels) -> None:
        self.heads, self.kernels, width = shape.heads, kernels, shape.width
        self.qkv = nnx.List(
            [linear(width, width, ("embed", "heads"), dtype, rngs, bias=True) for _ in range(3)]
        )
        self.proj = linear(width, width, ("heads", "embed"), dtype, rngs, bias=True)

    def __call__(self, x: Float[Array, "batch frame patch width"], angles: Array) -> Array:
        q, k, v = (project(x).reshape(*x.shape[:-1], self.heads, -1) for project in self.qkv)
        out = attend_patches(self.kernels, rotate(q, angles), rotate(k, angles), v)
        return self.proj(out.reshape(x.shape))


class VisionMlp(nnx.Module):
    def __init__(self, shape: VisionShape, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.linear_fc1 = linear(shape.width, shape.mlp, ("embed", "mlp"), dtype, rngs, bias=True)
        self.linear_fc2 = linear(shape.mlp, shape.width, ("mlp", "embed"), dtype, rngs, bias=True)

    def __call__(self, x: Array) -> Array:
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x).astype(jnp.float32), approximate=True))


class VisionBlock(nnx.Module):
    def __init__(self, shape: VisionShape, dtype: DTypeLike, rngs: nnx.Rngs, kernels: Kernels) -> None:
        self.norm1, self.norm2 = _layer_norm(shape.width, dtype, rngs), _layer_norm(shape.width, dtype, rngs)
        self.attn, self.mlp = VisionAttention(shape, dtype, rngs, kernels), VisionMlp(shape, dtype, rngs)

    def __call__(self, x: Float[Array, "batch frame patch width"], angles: Array) -> Array:
        x = constrain(x, "batch", None, None, None)
        x += self.attn(self.norm1(x), angles)
        return x + self.mlp(self.norm2(x))


class Merger(nnx.Module):
    def __init__(self, shape: VisionShape, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.joined = shape.width * shape.merge**2
        self.norm = _layer_norm(shape.width, dtype, rngs)
        self.linear_fc1 = linear(self.joined, self.joined, ("embed", "mlp"), dtype, rngs, bias=True)
        self.linear_fc2 = linear(self.joined, shape.out_width, ("mlp", "embed"), dtype, rngs, bias=True)

    def __call__(self, x: Float[Array, "... patch width"]) -> Float[Array, "... token out"]:
        x = self.linear_fc1(self.norm(x).reshape(*x.shape[:-2], -1, self.joined))
        return self.linear_fc2(jax.nn.gelu(x.astype(jnp.float32), approximate=False))


class PatchEmbedding(nnx.Module):
    def __init__(self, shape: VisionShape, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shape, self.dtype = shape, dtype
        size = (shape.width, 3, shape.temporal_patch, shape.patch, shape.patch)
        weight = rngs.params.normal(size) / np.sqrt(np.prod(size[1:]))
        self.weight = nnx.Param(weight, axes=("embed", None, None, None, None))
        self.bias = nnx.Param(jnp.zeros(shape.width))

    def __call__(self, frames: UInt8[Array, "batch frame y x 3"]) -> Float[Array, "batch frame patch width"]:
        shape, (batch, count, height, width, _) = self.shape, frames.shape
        merge, patch = shape.merge, shape.patch
        blocks = (height // (merge * patch), merge, patch, width // (merge * patch), merge, patch * 3)
        patches = frames.reshape(batch, count, *blocks).transpose(0, 1, 2, 5, 3, 6, 4, 7)
        patches = patches.reshape(batch, count, -1, patch * patch * 3)
        mean, std = (
            np.tile(np.float32(value), patch * patch) for value in (shape.pixel_mean, shape.pixel_std)
        )
        pixels = (patches.astype(jnp.float32) / 255 - mean) / std
        # A still image fills every time slot, so their weights can be summed first.
        weight = self.weight[...].sum(axis=2).transpose(2, 3, 1, 0).reshape(-1, shape.width)
        return flat_dot(pixels.astype(self.dtype), weight.astype(self.dtype)) + self.bias[...]


class VisionTower(nnx.Module):
    def __init__(
        self, shape: VisionShape, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs, kernels: Kernels = PLAIN
    ) -> None:
        self.shape, self.dtype, self.remat = shape, dtype, remat
        self.patch_embed = PatchEmbedding(shape, dtype, rngs)
        self.pos_embed = nnx.Embed(
            shape.position_side**2, shape.width, embedding_metadata={"axes": (None, "embed")}, rngs=rngs
        )
        self.blocks = stacked(lambda rngs: VisionBlock(shape, dtype, rngs, kernels), shape.depth, rngs)
        self.merger = Merger(shape, dtype, rngs)

    def __call__(
        self, frames: UInt8[Array, "batch frame y x 3"], used: Array | None = None
    ) -> Float[Array, "batch frame token out"]:
        """With `used`, only that many frames of each row need be right, and the rest cost little."""
        batch, count, height, width, _ = frames.shape
        rows, columns = height // self.shape.patch, width // self.shape.patch
        row, column = _patch_coordinates(rows, columns, self.shape.merge)
        x = (self.patch_embed(frames) + self._positions(rows, columns)[row, column]).astype(self.dtype)
        angles = self._angles(row, column)

        chunk = max(1, CHUNK_PATCHES // (rows * columns))
        if used is None or count <= chunk:

            def apply(block: VisionBlock, x: Array) -> Array:
                return block(x, angles)

            return self.merger(scan_layers(jax.checkpoint(apply) if self.remat else apply, self.blocks, x))

        def apply_to_chunks(block: VisionBlock, chunks: Array) -> Array:
            return map_used_chunks(lambda x: block(x, angles), chunks, -(-used // chunk))

        x = jnp.pad(x, [(0, 0), (0, -count % chunk), (0, 0), (0, 0)])
        chunks = scan_layers(
            apply_to_chunks, self.blocks, x.reshape(batch, -1, chunk, *x.shape[2:]).swapaxes(0, 1)
        )
        return self.merger(chunks.swapaxes(0, 1).reshape(x.shape)[:, :count])

    def _positions(self, rows: int, columns: int) -> Float[Array, "row column width"]:
        side = self.shape.position_side
        table = self.pos_embed.embedding[...].reshape(side, side, -1).astype(jnp.float32)
        weights = _corner_aligned_weights(rows, side), _corner_aligned_weights(columns, side)
        return jnp.einsum("ry,cx,yxw->rcw", *weights, table, precision=jax.lax.Precision.HIGHEST)

    def _angles(self, row: np.ndarray, column: np.ndarray) -> Float[Array, "patch pair"]:
        pairs = self.shape.width // self.shape.heads // 4
        frequencies = self.shape.rope_theta ** (-np.arange(pairs) / pairs)
        return jnp.asarray(
            np.hstack([np.outer(row, frequencies), np.outer(column, frequencies)]), jnp.float32
        )


def _patch_coordinates(rows: int, columns: int, merge: int) -> tuple[np.ndarray, np.ndarray]:
    """Patches are ordered by the block that merges them, then within it."""
    grid = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    row, column = grid.swapaxes(2, 3).reshape(2, -1)
    return row, column


def _corner_aligned_weights(size: int, side: int) -> np.ndarray:
    """Linear interpolation from `side` points to `size`. `jax.image.resize` aligns centres instead."""
    distance = np.abs(np.linspace(0, side - 1, size)[:, None] - np.arange(side))
    return np.maximum(0, 1 - distance).astype(np.float32)
