"""The commands on two and four processes, against the same commands on one."""

import json
import signal

import pytest
from safetensors.numpy import load

from tests.support.cluster import cluster
from tests.support.commands import SHORT_RUN, command, settings
from tests.support.fake_gcs import fake_gcs
from tests.support.models import relative_error
from tests.support.ours import flat

TRAIN = "act3d_jax.train"
MESH = settings(mesh__fsdp=2, mesh__tensor=2)


@pytest.fixture(scope="module")
def recipe(short_run):
    """A few gentle steps from a policy that moves already. Many would let rounding change the episodes."""
    return [
        *SHORT_RUN,
        *settings(model__path=short_run / "export", data__root=short_run / "data", eval__limit=8),
        *settings(sft__steps=8, sft__learning_rate=1e-4, sft__batch=4, checkpoint__every=1),
        *settings(grpo__steps=3, grpo__prompts=2, grpo__updates=2, grpo__validate_every=2, rollout__slots=4),
    ]


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    with cluster(1, 1, TRAIN, *recipe, f"--workdir={run}") as host:
        host.finish()
    return run


def rows(data):
    return [json.loads(line) for line in data.splitlines()]


def assert_same_episodes(data, path):
    for ours, expected in zip(rows(data), rows(path.read_bytes()), strict=True):
        assert (ours["qid"], ours["token_ids"]) == (expected["qid"], expected["token_ids"])
        assert ours["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-3)


def assert_same_run(read, alone, short_run):
    steps = rows((alone / "metrics.jsonl").read_bytes())
    assert any(step.get("nonzero_advantage_share") for step in steps) and "validation_accuracy" in steps[-2]
    for ours, expected in zip(rows(read("metrics.jsonl")), steps, strict=True):
        for name in ("stage", "step", "tokens", "reward", "moves", "validation_accuracy"):
            assert ours.get(name) == expected.get(name)
        assert ours["loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert ours["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=1e-3)
    for name in ("sft", "grpo", "first_view"):
        assert_same_episodes(read(f"eval/{name}/episodes.jsonl"), alone / f"eval/{name}/episodes.jsonl")
    model = "export/model.safetensors"
    before, expected = (flat(load((run / model).read_bytes())) for run in (short_run, alone))
    assert relative_error(flat(load(read(model))) - before, expected - before) < 1e-2


def test_pitfall_22_two_hosts_on_a_bucket_survive_a_preemption_and_a_kill_in_a_save(
    recipe, alone, short_run, tmp_path
):
    with fake_gcs() as gcs:
        model, data = (
            gcs.put_folder(short_run / "export", "model"),
            gcs.put_folder(short_run / "data", "data"),
        )
        recipe = [
            *recipe,
            *MESH,
            *settings(model__path=model, data__root=data, data__cache=tmp_path / "cache"),
        ]
        train = [TRAIN, *recipe, f"--workdir={gcs.url}/run"]

        with cluster(2, 2, *train) as hosts:
            hosts.wait_until(lambda: "run/checkpoints/sft/1/commit_success.txt" in gcs.objects)
            hosts.processes[1].send_signal(signal.SIGTERM)
            first, second = hosts.finish(status=75)
        step = rows(gcs.objects["run/metrics.jsonl"].data)[-1]["step"]
        assert f"Saved sft step {step};" in first and step < 7
        assert f"run/checkpoints/sft/{step}/commit_success.txt" in gcs.objects
        assert "fsdp 2 x tensor 2" in first and "sft" not in second, "only host 0 logs"

        with cluster(2, 2, *train) as hosts:
            gcs.refuse = lambda _, name: hosts.kill() if "sft/8/optimizer/ocdbt.process_1" in name else None
            hosts.finish(status=-signal.SIGKILL)
        assert gcs.names("run/checkpoints/sft/8/")
        assert "run/checkpoints/sft/8/commit_success.txt" not in gcs.objects
        gcs.refuse = lambda *_: None
        gcs.put("run/.act3d-run", b"")  # Spares the wait for the dead run's lease to expire.

        with cluster(2, 2, *train) as hosts:
            hosts.finish()
        assert_same_run(lambda name: gcs.objects[f"run/{name}"].data, alone, short_run)

        checkpoint = f"--checkpoint={gcs.url}/run"
        with cluster(2, 2, "act3d_jax.evaluate", *recipe, checkpoint, f"--output={gcs.url}/scores") as hosts:
            hosts.finish()
        assert_same_episodes(gcs.objects["scores/episodes.jsonl"].data, alone / "eval/grpo/episodes.jsonl")


@pytest.mark.slow
def test_four_hosts_with_tensor_peers_apart_match_one(recipe, alone, short_run, tmp_path):
    """Two of the hosts own no episodes. The run resumes from one process's checkpoint."""
    run = tmp_path / "run"
    with cluster(1, 1, TRAIN, *recipe, f"--workdir={run}") as host:
        host.wait_until((run / "checkpoints/sft/2").exists)
        host.processes[0].send_signal(signal.SIGTERM)
        assert "Saved sft step" in host.finish(status=75)[0]
    assert len(rows((run / "metrics.jsonl").read_bytes())) < 8
    with cluster(4, 1, TRAIN, *recipe, *MESH, f"--workdir={run}") as hosts:
        hosts.finish()
    assert_same_run(lambda name: (run / name).read_bytes(), alone, short_run)
    command("export", f"--checkpoint={run}", f"--output={tmp_path}/model")
    assert (tmp_path / "model/model.safetensors").read_bytes() == (
        run / "export/model.safetensors"
    ).read_bytes()


def test_a_workdir_that_the_hosts_do_not_share_is_refused_on_all(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    with cluster(2, 1, TRAIN, *SHORT_RUN, "--workdir=run", folders=folders) as hosts:
        assert all("Host 1 sees another" in printed for printed in hosts.finish(status=1))
