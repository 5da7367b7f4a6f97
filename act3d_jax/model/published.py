"""The published models' configs, so that planning and benchmarks need no download."""

from typing import Any

from act3d_jax.model.architecture import Architecture

# Layers, width, MLP, attention heads, key heads, DeltaNet value heads; the tower's depth, width, MLP, heads.
_SIZES = {
    "0.8B": ((24, 1024, 3584, 8, 2, 16), (12, 768, 3072, 12)),
    "2B": ((24, 2048, 6144, 8, 2, 16), (24, 1024, 4096, 16)),
    "4B": ((32, 2560, 9216, 16, 4, 32), (24, 1024, 4096, 16)),
    "9B": ((32, 4096, 12288, 16, 4, 32), (27, 1152, 4304, 16)),
    "27B": ((64, 5120, 17408, 24, 4, 48), (27, 1152, 4304, 16)),
}
PUBLISHED = {f"Qwen/Qwen3.5-{size}": size for size in _SIZES}
PREPROCESSOR = {
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def published_config(size: str) -> dict[str, Any]:
    """The entries of `config.json` that decide the computation."""
    (layers, width, mlp, heads, kv_heads, value_heads), (depth, tower, tower_mlp, tower_heads) = _SIZES[size]
    return {
        "model_type": "qwen3_5",
        "tie_word_embeddings": width < 4096,
        "text_config": {
            "vocab_size": 248_320,
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": mlp,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_theta": 10_000_000},
        },
        "vision_config": {
            "depth": depth,
            "hidden_size": tower,
            "intermediate_size": tower_mlp,
            "num_heads": tower_heads,
            "out_hidden_size": width,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 2304,
        },
    }


def published_architecture(size: str) -> Architecture:
    return Architecture.parse(published_config(size), PREPROCESSOR)
