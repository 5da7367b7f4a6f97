"""A Hugging Face folder of random weights, with the proportions of Qwen3.5-9B."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from act3d_jax.model.architecture import Architecture
from act3d_jax.model.names import EMBEDDING, tensor_shapes
from act3d_jax.model.published import PREPROCESSOR, published_config
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.tensor_files import SINGLE_FILE
from act3d_jax.runtime.files import write_json
from scripts.benchmarks.sizes import Size

VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD = VISION_IDS = (0, 1, 2, 3)


def write_model(folder: Path, size: Size, seed: int) -> None:
    config: dict[str, Any] = published_config("9B") | {
        "vision_start_token_id": VISION_START,
        "vision_end_token_id": VISION_END,
        "image_token_id": IMAGE_PAD,
        "video_token_id": VIDEO_PAD,
    }
    config["text_config"] |= _text_config(size)
    config["vision_config"] |= _vision_config(size)
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", _preprocessor_config(size))

    rng = np.random.default_rng(seed)
    shapes = tensor_shapes(jax.eval_shape(lambda: Qwen35(Architecture.read(folder), rngs=nnx.Rngs(0))))
    tensors = {name: _random_tensor(name, shape, rng).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})


def _random_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    # As usually initialised, the recurrent state forgets within a few tokens: that hides a mishandled
    # cache, and fills the delta rule with subnormal numbers, which some CPUs are slow at.
    if name.endswith("A_log"):
        return rng.uniform(-6, -2, shape)
    if name == EMBEDDING:  # Smaller ones double bfloat16's error in the logits, in transformers too.
        return rng.normal(0, 1, shape)
    if len(shape) > 1:
        return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
    # The language model's other norms store an offset from one.
    plain_scale = name.endswith("weight") and ("visual" in name or "attn.norm" in name)
    return rng.normal(float(plain_scale), 0.1, shape)


def _text_config(size: Size) -> dict[str, Any]:
    # Four heads are the fewest that keep the 9B's ratios of query heads to key heads.
    head_size = size.width // 4
    frequencies = head_size // 8
    return {
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": 3 * size.width,
        "num_hidden_layers": size.layers,
        "full_attention_interval": 4,
        "head_dim": head_size,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [len(range(axis, frequencies, 3)) for axis in range(3)],
        },
    }


def _vision_config(size: Size) -> dict[str, Any]:
    def scaled(width_in_9b: int) -> int:
        return 8 * round(width_in_9b * size.width / 4096 / 8)

    return {
        "depth": round(27 * size.layers / 32),
        "hidden_size": scaled(1152),
        "intermediate_size": scaled(4304),
        "num_heads": 2,
        "out_hidden_size": size.width,
    }


def _preprocessor_config(size: Size) -> dict[str, Any]:
    # The two "edges" are areas. The release's lower one would enlarge a tiny frame.
    smallest_area = min(65_536, size.frame_width * size.frame_height)
    return PREPROCESSOR | {"size": {"shortest_edge": smallest_area, "longest_edge": 16_777_216}}
