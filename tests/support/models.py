"""Small random Qwen3.5 models, made by transformers, and the reference computations on them."""

import gzip
import json
import shutil

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Transcript

START, END, PAD = 1, 2, 3
VOCAB = 96
GRID = ImageGrid(PAD, rows=2, columns=3, cell=8)
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    # A small theta and these sections let every axis turn some channels noticeably.
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
PREPROCESSOR = {
    "size": {"shortest_edge": 64, "longest_edge": 2**20},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def write_random_model(folder, tied=False, **text):
    """Every tensor is random, and the recurrent state decays slowly: default weights hide bugs."""
    config = Qwen3_5Config(
        text_config=TEXT | {"vocab_size": VOCAB, "tie_word_embeddings": tied} | text,
        vision_config=VISION,
        tie_word_embeddings=tied,
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=PAD,
        video_token_id=0,
    )
    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -5, -2)
        else:
            plain_scale = (
                weight.ndim == 1 and name.endswith("weight") and ("visual" in name or "attn.norm" in name)
            )
            torch.nn.init.normal_(
                weight, float(plain_scale), 0.3 if weight.ndim == 1 else weight[0].numel() ** -0.5
            )
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def copy_real_files(qwen_files, folder):
    folder.mkdir(exist_ok=True)
    names = ["config.json", "tokenizer_config.json", "chat_template.jinja"]
    for name in [*names, "preprocessor_config.json", "video_preprocessor_config.json"]:
        shutil.copyfile(qwen_files / name, folder / name)
    (folder / "tokenizer.json").write_bytes(gzip.decompress((qwen_files / "tokenizer.json.gz").read_bytes()))
    return folder


def load_reference(folder):
    model, report = Qwen3_5ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def reference_inputs(model, folder, token_ids, frames):
    ids = torch.tensor([list(token_ids)])
    pixels = AutoImageProcessor.from_pretrained(folder)(
        [np.array(frame) for frame in frames], return_tensors="pt"
    )
    return {"input_ids": ids, "mm_token_type_ids": (ids == model.config.image_token_id).int(), **pixels}


def reference_logprobs(model, folder, transcript, temperature, banned):
    """Of the transcript's sampled tokens."""
    places = torch.tensor(transcript.model_mask).nonzero()[:, 0]
    inputs = reference_inputs(model, folder, transcript.token_ids, transcript.frames)
    logits = model(**inputs, use_cache=False, logits_to_keep=places - 1).logits[0] / temperature
    logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, places, None])[:, 0]


def assert_replays_in_transformers(folder, output, rows):
    """Rows of an `episodes.jsonl` in `output`, against the model in `folder`."""
    model = load_reference(folder)
    for row in rows:
        frames = [Image.open(output / path) for path in row["frames"]]
        assert len(frames) == len(row["actions"]) + 1
        transcript = Transcript(row["token_ids"], row["model_mask"], row["logprobs"], frames)
        with torch.no_grad():
            expected = reference_logprobs(model, folder, transcript, row["temperature"], row["banned_ids"])
        np.testing.assert_allclose(
            np.array(row["logprobs"])[np.array(row["model_mask"]) == 1], expected, atol=2e-3
        )


def random_frame(rng, shape=GRID.frame_shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def random_text(rng, length):
    return rng.integers(4, VOCAB, length).tolist()


def random_transcript(rng, turn_lengths):
    transcript = Transcript()
    for length in turn_lengths:
        cue = [*random_text(rng, 2), START, *[PAD] * GRID.tokens, END, *random_text(rng, 3)]
        transcript.token_ids += cue + random_text(rng, length)
        transcript.model_mask += [0] * len(cue) + [1] * length
        transcript.frames.append(random_frame(rng))
    transcript.logprobs += [0.0] * len(transcript.token_ids)
    return transcript


def relative_error(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
