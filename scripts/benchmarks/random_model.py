"""A Hugging Face folder of random weights, with the proportions of Qwen3.5-9B."""

import json
from pathlib import Path
from typing import Any

from scripts.benchmarks.sizes import Size

PATCH = 16
MERGE = 2
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD = VISION_IDS = (0, 1, 2, 3)


def write_model(folder: Path, size: Size, seed: int) -> None:
    # Imported here, so that the JAX side's process never holds PyTorch.
    import torch
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    config = Qwen3_5Config(
        text_config=_text_config(size),
        vision_config=_vision_config(size),
        tie_word_embeddings=False,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_id=IMAGE_PAD,
        video_token_id=VIDEO_PAD,
    )
    torch.manual_seed(seed)
    model = Qwen3_5ForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        # As initialised, the recurrent state forgets within a few tokens: that hides a mishandled
        # cache, and fills the delta rule with subnormal numbers, which some CPUs are slow at.
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -6.0, -2.0)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_preprocessor_config(size), indent=2))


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
        "patch_size": PATCH,
        "spatial_merge_size": MERGE,
    }


def _preprocessor_config(size: Size) -> dict[str, Any]:
    # The two "edges" are areas. The release's lower one would enlarge a tiny frame.
    smallest_area = min(65_536, size.frame_width * size.frame_height)
    return {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": smallest_area, "longest_edge": 16_777_216},
        "patch_size": PATCH,
        "temporal_patch_size": 2,
        "merge_size": MERGE,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
