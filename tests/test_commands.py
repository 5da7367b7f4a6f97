"""`train`, `evaluate` and `export`, run as a user would, on a short quickstart."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import SHORT_RUN, command, read_rows, settings
from tests.support.judge_servers import by_exact_match, stub_server
from tests.support.models import assert_replays_in_transformers, relative_error
from tests.support.ours import flat

FIGURES = {
    *(
        "loss",
        "reward",
        "reward/judge",
        "reward/exact",
        "reward/interaction",
        "reward/format",
        "accuracy",
        "moves",
    ),
    *("grounded_share", "format_errors", "kl", "clip_share", "logprob_gap", "tokens_per_second", "seconds"),
    *("seconds/rollout", "seconds/judge_wait", "seconds/scoring", "seconds/update"),
}


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """A quickstart run that is just long enough for its policy to move and answer."""
    folder = tmp_path_factory.mktemp("short")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "compiled"))  # For the later commands.
        command("train", *SHORT_RUN, f"--workdir={folder}/run")
        yield folder / "run"


def weights(folder):
    return flat(load_file(folder / "model.safetensors"))


def losses(run):
    return [(row["stage"], row["step"], row["loss"]) for row in read_rows(run / "metrics.jsonl")]


def rewound(short_run, folder):
    """A copy of the run as it was after SFT."""
    shutil.copytree(short_run, folder)
    shutil.rmtree(folder / "checkpoints/grpo")
    return folder


def test_a_run_writes_its_figures_summary_and_checkpoints(short_run):
    rows = read_rows(short_run / "metrics.jsonl")
    assert [(row["stage"], row["step"]) for row in rows] == [
        *(("sft", step) for step in range(1, 121)),
        *(("grpo", step) for step in range(1, 5)),
    ]
    assert rows[119]["loss"] < rows[0]["loss"] / 5
    assert rows[-1].keys() >= FIGURES
    board = EventAccumulator(str(short_run / "tensorboard/grpo")).Reload()
    assert [event.value for event in board.Scalars("reward")] == pytest.approx(
        [row["reward"] for row in rows[120:]]
    )

    summary = json.loads((short_run / "summary.json").read_text())
    for name in ("first_view", "sft", "grpo"):
        episodes = read_rows(short_run / "eval" / name / "episodes.jsonl")
        assert summary[name]["accuracy"] == np.mean([row["answer"] in row["answers"] for row in episodes])
        assert any(row["actions"] for row in episodes) == (name != "first_view")
    assert sorted(step.name for step in short_run.glob("checkpoints/*/[0-9]*")) == ["120", "4", "80"]


def test_pitfall_11_the_trainer_scores_what_the_sampler_drew(short_run):
    """At temperature 0.7, with the vision tokens banned on both sides."""
    rows = [row for row in read_rows(short_run / "metrics.jsonl") if row["stage"] == "grpo"]
    assert all(0 < row["logprob_gap_max"] < 1e-3 for row in rows)


def test_a_killed_run_resumes_to_the_same_losses_and_weights(short_run, tmp_path):
    arguments = [*SHORT_RUN, f"--workdir={tmp_path}"]
    with subprocess.Popen(
        [sys.executable, "-m", "act3d_jax.train", *arguments], stderr=subprocess.DEVNULL
    ) as first:
        while not (tmp_path / "checkpoints/sft/40").exists():
            assert first.poll() is None
            time.sleep(0.02)
        first.send_signal(signal.SIGKILL)
    assert not (tmp_path / "checkpoints/sft/120").exists()
    # Stopping in GRPO as well shows that its reference policy and optimizer come back.
    command("train", *arguments, *settings(grpo__steps=2))
    shutil.rmtree(tmp_path / "data/model-seed0")  # The run no longer needs its base model.
    command("train", *arguments)
    assert losses(tmp_path) == losses(short_run)
    np.testing.assert_array_equal(weights(tmp_path / "export"), weights(short_run / "export"))


def test_steps_on_a_2x2_mesh_equal_those_on_one_device(short_run, tmp_path, monkeypatch):
    run = rewound(short_run, tmp_path / "run")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    command("train", *SHORT_RUN, f"--workdir={run}", *settings(mesh__fsdp=2, mesh__tensor=2))
    for ours, expected in zip(
        *(read_rows(one / "metrics.jsonl")[120:] for one in (run, short_run)), strict=True
    ):
        assert (ours["reward"], ours["tokens"]) == (expected["reward"], expected["tokens"])
        assert ours["loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert ours["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=1e-3)
    command("export", f"--checkpoint={short_run}/checkpoints/sft/120", f"--output={tmp_path}/before")
    before = weights(tmp_path / "before")
    assert relative_error(weights(run / "export") - before, weights(short_run / "export") - before) < 1e-2


def test_pitfall_13_a_failing_judge_stops_the_run_before_any_update(short_run, tmp_path):
    run = rewound(short_run, tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    summary["sft"]["conditions"]["judge"] = "endpoint"  # So that the run goes straight to GRPO.
    (run / "summary.json").write_text(json.dumps(summary))
    with stub_server(
        lambda request: 500 if "Is there a " in request.case.question else by_exact_match(request)
    ) as judge:
        judging = settings(judge__kind="endpoint", judge__url=judge.url)
        printed = command("train", *SHORT_RUN, f"--workdir={run}", *judging, fails=True)
    assert "grpo:" in printed and judge.url in printed.splitlines()[-1]
    assert losses(run)[-1][:2] == ("sft", 120)
    assert not list(run.glob("checkpoints/grpo/*"))
    assert json.loads((run / "summary.json").read_text()).keys() == {"sft"}, "the old figures are outdated"


def test_evaluated_episodes_replay_in_transformers_on_the_export(short_run, tmp_path):
    command("export", f"--checkpoint={short_run}", f"--output={tmp_path}/model")
    np.testing.assert_array_equal(weights(tmp_path / "model"), weights(short_run / "export"))
    output = tmp_path / "scores"
    command("evaluate", *SHORT_RUN, f"--checkpoint={short_run}", f"--output={output}", "--save_frames")
    rows = read_rows(output / "episodes.jsonl")
    assert max(len(row["actions"]) for row in rows) >= 2
    assert [row["token_ids"] for row in rows] == [
        r["token_ids"] for r in read_rows(short_run / "eval/grpo/episodes.jsonl")
    ]
    assert_replays_in_transformers(tmp_path / "model", output, rows)

    assert "already holds" in command("export", f"--checkpoint={short_run}", f"--output={output}", fails=True)
    assert "already holds" in command(
        "evaluate", *SHORT_RUN, f"--checkpoint={short_run}", f"--output={output}", fails=True
    )


def test_a_changed_setting_cannot_continue_a_run(short_run):
    printed = command(
        "train", *SHORT_RUN, f"--workdir={short_run}", *settings(grpo__kl_weight=0.1), fails=True
    )
    assert "grpo.kl_weight was 0.005, now 0.1" in printed


def test_the_bare_paper_command_says_what_is_missing(tmp_path):
    with stub_server() as judge:
        pass  # Its port is now closed.
    printed = command(
        "train", "--config=configs/grpo_mixed.py", *settings(judge__url=judge.url), fails=True, cwd=tmp_path
    )
    assert all(name in printed for name in (judge.url, "sft_train.parquet", "rl_train.parquet", "data.root"))


def test_predictions_are_scored_without_a_model_or_meshes(tmp_path):
    truths = {"1": "red chair", "2": "2", "3": "desk", "4": "lamp"}
    rows = (
        {"qid": qid, "question": "What?", "answers": [truth], "mesh_path": "absent.ply"}
        for qid, truth in truths.items()
    )
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    answers = [
        {"qid": qid, "answer": answer} for qid, answer in enumerate(["The red chair.", "two", "sofa", ""], 1)
    ]
    arguments = [
        "--config=quickstart",
        "--questions=questions.jsonl",
        "--predictions=answers.jsonl",
        "--output=out",
    ]

    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, answers[:3])))
    assert "no answer to 1 of 4" in command("evaluate", *arguments, fails=True, cwd=tmp_path)
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, answers)))
    command("evaluate", *arguments, cwd=tmp_path)
    assert json.loads((tmp_path / "out/scores.json").read_text())["mean"] == {
        "exact": 0.25,
        "released": 0.5,
        "judge": 0.25,
    }
