"""`train`, `evaluate` and `export`, run as a user would, on a short quickstart."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.cluster import cluster
from tests.support.commands import SHORT_RUN, command, read_rows, settings
from tests.support.judge_servers import by_exact_match, stub_server
from tests.support.models import assert_replays_in_transformers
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


def test_pitfall_23_a_run_killed_in_a_save_resumes_to_the_same_episodes_and_weights(short_run, tmp_path):
    arguments, steps = [*SHORT_RUN, f"--workdir={tmp_path}"], tmp_path / "checkpoints/sft"
    with cluster(1, 1, "act3d_jax.train", *arguments) as host:
        host.wait_until(lambda: any(steps.glob("80.*")))
    assert [step.name for step in steps.iterdir() if step.name.isdigit()] == ["40"], "in its second epoch"
    # Stopping in GRPO as well shows that its reference policy and optimizer come back.
    command("train", *arguments, *settings(grpo__steps=2))
    shutil.rmtree(tmp_path / "data/model-seed0")  # The run no longer needs its base model.
    command("train", *arguments)
    assert losses(tmp_path) == losses(short_run)
    np.testing.assert_array_equal(weights(tmp_path / "export"), weights(short_run / "export"))
    episodes = "eval/grpo/episodes.jsonl"
    assert read_rows(tmp_path / episodes) == read_rows(short_run / episodes)


def test_lora_starts_grpo_at_its_reference_saves_on_time_and_exports_merged(short_run, tmp_path):
    base, run = shutil.copytree(short_run / "export", tmp_path / "base"), tmp_path / "run"
    arguments = [*SHORT_RUN, f"--workdir={run}", *settings(model__path=base, data__root=short_run / "data")]
    arguments += settings(lora__rank=4, model__freeze_vision=True, sft__steps=5, grpo__steps=2)
    command("train", *arguments, *settings(checkpoint__minutes=1e-9))
    first, second = read_rows(run / "metrics.jsonl")[5:]
    assert first["kl"] < 1e-10 < 1e-7 < second["kl"]
    assert max(first["logprob_gap_max"], second["logprob_gap_max"]) < 1e-3
    assert sorted(step.name for step in run.glob("checkpoints/sft/*")) == ["4", "5"]

    before, after = (load_file(folder / "model.safetensors") for folder in (base, run / "export"))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if ".layers." in name and before[name].ndim == 2}
    gate = "model.language_model.layers.0.mlp.gate_proj.weight"
    assert np.linalg.matrix_rank(after[gate] - before[gate], tol=1e-5) == 4

    shutil.rmtree(base)
    command("evaluate", *SHORT_RUN, f"--checkpoint={run}", f"--output={tmp_path}/scores", "--save_frames")
    assert_replays_in_transformers(
        run / "export", tmp_path / "scores", read_rows(tmp_path / "scores/episodes.jsonl")
    )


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
