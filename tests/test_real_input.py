"""The paper's config, on real scans at 640x480, with the real tokenizer and a real judge."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoProcessor, Qwen3_5ForConditionalGeneration

from act3d_jax import Camera, load_scene
from act3d_jax.episode.records import Question, Step, Trajectory
from tests.support import models
from tests.support.commands import command, read_rows, settings
from tests.support.judge_servers import smollm_server
from tests.support.released import write_released_rl, write_released_sft

# Model-labelled: a start pose, what kind of room it is, and whether it has a chair.
SCANS = {
    "3rscan_bathroom/mesh.refined.v2.rot.ply": ((0.0, 0.0, 0.0), "bathroom", "no"),
    "office_chairs.ply": ((0.0, 0.0, 0.0), "office", "yes"),
    "phone_room.glb": ((0.0, 0.0, 0.3), "empty room", "no"),
}
GAIN = 2000


def write_small_qwen(real_files, folder):
    """Random weights that the paper's learning rate can train in a hundred steps.

    Adam moves a weight by about the rate, whatever its size. So matrices are GAIN times smaller than
    usual, and the norms before them make up for it.
    """
    shutil.copytree(real_files, folder)
    config = json.loads((folder / "config.json").read_text())
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config["text_config"] |= (
        models.TEXT | layers | {"rms_norm_eps": 1e-12, "num_attention_heads": 2, "num_key_value_heads": 1}
    )
    config["vision_config"] |= {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": 32,
    }
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        if name.endswith(("layernorm.weight", "language_model.norm.weight")):
            torch.nn.init.constant_(weight, GAIN)
        elif weight.ndim == 2 and ("visual" not in name or "merger.linear_fc2" in name):
            torch.nn.init.normal_(weight, std=(1 if "embed_tokens" in name else 0.1) / GAIN)
        elif "conv1d" in name:
            torch.nn.init.normal_(weight, std=0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def write_data(sample_scenes, root):
    questions, trajectories = [], []
    for name, (eye, kind, has_chair) in SCANS.items():
        mesh = root / "scans" / name
        mesh.parent.mkdir(parents=True, exist_ok=True)
        mesh.symlink_to(sample_scenes / name)
        start, bounds = Camera(eye, (eye[0] + 1, eye[1], eye[2] - 0.3)), load_scene(mesh).bounds
        for text, answer in (("What kind of room is this?", kind), ("Is there a chair?", has_chair)):
            question = Question(
                f"q{len(questions)}", text, (answer,), str(mesh), start, bounds, source="scanqa"
            )
            questions.append(question)
            for turns in (1, 2):
                steps = (Step("Look further.", "turn_left+2"),) * turns
                trajectories.append(Trajectory(question, steps, "Seen enough.", answer))
    write_released_sft(root / "annotations/sft_train.parquet", trajectories, root)
    write_released_rl(root / "annotations/rl_train.parquet", questions, root)
    return root


@pytest.mark.timeout(1500)
def test_the_paper_config_trains_evaluates_and_exports(real_files, sample_scenes, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    base, run, scores = write_small_qwen(real_files, tmp_path / "base"), tmp_path / "run", tmp_path / "scores"
    config = [
        "--config=configs/grpo_mixed.py",
        *settings(model__path=base, data__root=write_data(sample_scenes, tmp_path / "data")),
        *settings(
            sft__steps=80, sft__batch=1, grpo__steps=1, grpo__prompts=4, grpo__group=4, grpo__tokens=1344
        ),
        *settings(env__context=2048, env__prompt_tokens=704, packing__row_tokens=2048, rollout__slots=4),
        *settings(sft__decay_steps=80),  # At a constant rate, the last single example decides the policy.
    ]
    with smollm_server() as url:
        command(
            "train",
            *config,
            *settings(judge__url=url, judge__concurrency=2, judge__timeout=120),
            f"--workdir={run}",
        )

    step = read_rows(run / "metrics.jsonl")[-1]
    assert step["stage"] == "grpo"
    assert step["moves"] >= 0.5
    assert step["nonzero_advantage_share"] > 0
    assert step["logprob_gap_max"] < 2e-3
    assert json.loads((run / "summary.json").read_text()).keys() == {"sft", "grpo", "first_view"}

    # Pitfall 24: the export's files are the base's, and it gives transformers the same probabilities.
    export = run / "export"
    for file in base.iterdir():
        assert ((export / file.name).read_bytes() == file.read_bytes()) == (
            file.stem not in ("model", "generation_config")
        )
    assert json.loads((export / "generation_config.json").read_text())["eos_token_id"] == [248046, 248044]
    assert AutoProcessor.from_pretrained(export).image_token_id == 248056
    questions = [f"--questions={tmp_path}/data/annotations/rl_train.parquet", *settings(judge__kind="rule")]
    command("evaluate", *config, *questions, f"--checkpoint={export}", f"--output={scores}", "--save_frames")
    longest = max(read_rows(scores / "episodes.jsonl"), key=lambda row: len(row["actions"]))
    assert len(longest["actions"]) >= 2
    models.assert_replays_in_transformers(export, scores, [longest])
