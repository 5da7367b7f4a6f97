"""A tiny Qwen3.5 with random weights and a small vocabulary, written as an ordinary Hugging Face folder."""

import random
import re
from itertools import chain
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from act3d_jax.episode.chat import STOP_TOKENS, VISION_TOKENS
from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.turns import CLOSE_ANSWER, OPEN_ANSWER, write_call
from act3d_jax.model.architecture import FULL, LINEAR, Architecture
from act3d_jax.model.exporting import write_weights
from act3d_jax.model.qwen import Qwen35
from act3d_jax.runtime.files import AnyPath, atomic_folder, write_json
from act3d_jax.teaching.geometric import teach
from act3d_jax.teaching.questions import make_tasks
from act3d_jax.world.rooms import COLOURS, FURNITURE, make_room

WIDTH, PATCH = 64, 8
TEXT = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "layer_types": [LINEAR, FULL],
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 1,
    "out_hidden_size": WIDTH,
    "patch_size": PATCH,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}
PREPROCESSOR = {
    "size": {"shortest_edge": (2 * PATCH) ** 2, "longest_edge": 2**20},
    "patch_size": PATCH,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.25, 0.25, 0.25],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
SPECIAL = [*STOP_TOKENS, "<|im_start|>", *VISION_TOKENS]
TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]


def write_scratch_model(target: AnyPath, seed: int, prompts: Prompts) -> None:
    with atomic_folder(target) as folder:
        tokenizer = _make_tokenizer(_phrases(prompts))
        tokenizer.save(str(folder / "tokenizer.json"))
        end_of_turn, padding = STOP_TOKENS
        tokenizer_config = {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": end_of_turn,
            "pad_token": padding,
        }
        write_json(folder / "tokenizer_config.json", tokenizer_config)
        (folder / "chat_template.jinja").write_text(
            Path(__file__).with_name("scratch_chat.jinja").read_text()
        )
        write_json(folder / "preprocessor_config.json", PREPROCESSOR)
        write_json(folder / "config.json", _config(tokenizer))
        architecture = Architecture.read(folder)
        write_weights(
            jax.jit(lambda key: Qwen35(architecture, rngs=nnx.Rngs(key)))(jax.random.key(seed)), folder
        )


def _phrases(prompts: Prompts) -> list[str]:
    """What stands between special tokens and the words that matter, in episodes of procedural rooms."""
    texts = [f"system\n{prompts.system}", "user\n", "user\n<tool_response>\n", "assistant\n<think>\n"]
    texts += [f"{prompts.force}\n</tool_response>", "\n</think>\n\n"]
    rng = random.Random(0)
    for room in [make_room(rng) for _ in range(50)]:
        for task in chain(*make_tasks(room, "", "", rng)):
            trajectory = teach(task, room)
            texts += ["\n" + prompts.ask(task.question.text, room.bounds), trajectory.answer]
            texts.append(f"{trajectory.thought}\n</think>\n\n")
            for step in trajectory.steps:
                observation = f"\n{prompts.observe(step.action, room.start)}\n</tool_response>"
                texts += [f"{step.thought}\n</think>\n\n", write_call(step.action), observation]
    # Anything with a decimal point in it is a measurement, and is spelt out.
    words = re.compile(rf"( ?\b(?:{'|'.join([*COLOURS, *FURNITURE])})\b)|-?\d+\.\d+")
    return sorted({piece for text in texts for piece in words.split(text) if piece and len(piece) > 1})


def _make_tokenizer(phrases: list[str]) -> Tokenizer:
    """Single bytes, so that any text can be written, and a token for each phrase, so that episodes are short.

    Phrases cannot be merges: transformers cuts any Qwen3.5 text into words before it applies those.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([*TAGS, OPEN_ANSWER, CLOSE_ANSWER, *phrases])
    return tokenizer


def _config(tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    size = tokenizer.get_vocab_size()
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "float32",
        "tie_word_embeddings": False,
        "text_config": {"model_type": "qwen3_5_text", "vocab_size": size + -size % 32, **TEXT},
        "vision_config": VISION,
        **{f"{name}_token_id": tokenizer.token_to_id(f"<|{token}|>") for name, token in ids.items()},
    }
