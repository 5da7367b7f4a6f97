"""The shape of a model, read from its Hugging Face files."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from act3d_jax.errors import Act3dError

LINEAR, FULL = "linear_attention", "full_attention"


@dataclass(frozen=True)
class TextShape:
    vocab: int
    width: int
    mlp: int
    layer_types: tuple[str, ...]
    heads: int
    kv_heads: int
    head_size: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int
    rotary_size: int
    rope_theta: float
    mrope_section: tuple[int, ...]
    eps: float
    tied: bool

    @property
    def period(self) -> int:
        """The length of the shortest run of layers whose repeats make the model."""
        types, depth = self.layer_types, len(self.layer_types)
        return next(n for n in range(1, depth + 1) if types[:n] * (depth // n) == types)


@dataclass(frozen=True)
class VisionShape:
    depth: int
    width: int
    mlp: int
    heads: int
    out_width: int
    patch: int
    temporal_patch: int
    merge: int
    position_side: int
    rope_theta: float
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]


@dataclass(frozen=True)
class Architecture:
    text: TextShape
    vision: VisionShape

    @classmethod
    def read(cls, folder: Path) -> Architecture:
        config = read_json(folder / "config.json")
        if config.get("model_type") != "qwen3_5":
            raise Act3dError(
                f"{folder} holds a {config.get('model_type')!r} model; only dense Qwen3.5 with its vision "
                "tower (model_type 'qwen3_5') is supported."
            )
        try:
            return cls.parse(config, read_preprocessor(folder))
        except KeyError as error:
            raise Act3dError(f"The model's config in {folder} lacks {error}.") from None

    @classmethod
    def parse(cls, config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
        return cls(_text_shape(config), _vision_shape(config["vision_config"], preprocessor))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Act3dError(f"Cannot read {path}: {error}") from None


def read_preprocessor(folder: Path) -> dict[str, Any]:
    released, resaved = folder / "preprocessor_config.json", folder / "processor_config.json"
    # transformers nests the image settings in another file when it saves a whole processor.
    if resaved.exists() and not released.exists():
        return read_json(resaved)["image_processor"]
    return read_json(released)


def _text_shape(config: dict[str, Any]) -> TextShape:
    text = config["text_config"]
    rope = text["rope_parameters"]
    expected = {"rope_type": "default", "hidden_act": "silu", "attention_bias": False}
    for name, value in expected.items():
        if (found := (text | rope).get(name, value)) != value:
            raise Act3dError(f"The model's {name} is {found!r}; only {value!r} is supported.")
    layer_types = text.get("layer_types") or [
        LINEAR if (layer + 1) % text.get("full_attention_interval", 4) else FULL
        for layer in range(text["num_hidden_layers"])
    ]
    return TextShape(
        vocab=text["vocab_size"],
        width=text["hidden_size"],
        mlp=text["intermediate_size"],
        layer_types=tuple(layer_types),
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head_size=text["head_dim"],
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_size=text["linear_key_head_dim"],
        value_size=text["linear_value_head_dim"],
        conv_taps=text["linear_conv_kernel_dim"],
        rotary_size=int(text["head_dim"] * (text | rope).get("partial_rotary_factor", 0.25)),
        rope_theta=rope["rope_theta"],
        mrope_section=tuple(rope.get("mrope_section", (11, 11, 10))),
        eps=text["rms_norm_eps"],
        tied=config.get("tie_word_embeddings", False),
    )


def _vision_shape(vision: dict[str, Any], preprocessor: dict[str, Any]) -> VisionShape:
    return VisionShape(
        depth=vision["depth"],
        width=vision["hidden_size"],
        mlp=vision["intermediate_size"],
        heads=vision["num_heads"],
        out_width=vision["out_hidden_size"],
        patch=vision["patch_size"],
        temporal_patch=vision["temporal_patch_size"],
        merge=vision["spatial_merge_size"],
        position_side=round(vision["num_position_embeddings"] ** 0.5),
        rope_theta=vision.get("rope_parameters", {}).get("rope_theta", 10_000.0),
        pixel_mean=tuple(preprocessor["image_mean"]),
        pixel_std=tuple(preprocessor["image_std"]),
    )
