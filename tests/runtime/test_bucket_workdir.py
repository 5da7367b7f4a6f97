import os
import time
from threading import Event

import pytest

from act3d_jax.errors import Act3dError
from act3d_jax.runtime import lease
from act3d_jax.runtime.config import load_config
from act3d_jax.runtime.workdir import Workdir

pytest_plugins = ["tests.support.fake_gcs"]

LOCK = "run/.act3d-run"


@pytest.fixture
def run(gcs, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    return Workdir(f"{gcs.url}/run")


def test_only_a_committed_step_binds_the_config(gcs, run):
    run.begin(load_config("grpo_mixed"), {"sft": 20, "grpo": 0}, {})
    gcs.put("run/checkpoints/sft/10/weights/manifest.ocdbt", b"")
    run.check_config(reseeded := load_config("grpo_mixed", {"seed": 1}))
    gcs.put("run/checkpoints/sft/9/commit_success.txt", b"")
    assert run.last_step("sft") == 9
    with pytest.raises(Act3dError, match="seed was 0, now 1"):
        run.check_config(reseeded)


def test_a_live_run_keeps_others_out_and_frees_the_folder_at_once(run):
    with run.locked(), pytest.raises(Act3dError, match="Another run"), run.locked():
        pass
    start = time.monotonic()
    with run.locked():
        assert time.monotonic() - start < lease.EXPIRY_SECONDS / 2


def test_a_dead_run_is_waited_out(gcs, run, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    gcs.put(LOCK, b"a killed run")
    start = time.monotonic()
    with run.locked():
        assert time.monotonic() - start >= 0.3
        assert str(os.getpid()).encode() in gcs.objects[LOCK].data


def test_a_run_that_has_lost_its_lease_ends(gcs, run, monkeypatch):
    ended = Event()
    monkeypatch.setattr(os, "_exit", lambda status: ended.set())

    def overtake(method, name):
        if method == "POST":
            gcs.put(LOCK, b"a newer run")

    with run.locked():
        gcs.refuse = overtake
        assert ended.wait(10)
    assert gcs.objects[LOCK].data == b"a newer run"


def test_a_run_outlives_a_heartbeat_that_fails(gcs, run):
    statuses, recovered = iter([403]), Event()
    with run.locked():
        gcs.refuse = lambda method, name: next(statuses, None) or recovered.set()
        assert recovered.wait(10)


def test_an_unusable_workdir_gets_one_line(gcs, run):
    with pytest.raises(Act3dError, match="bucket does not exist"), Workdir("gs://absent/run").locked():
        pass
    gcs.refuse = lambda method, name: 403 if method == "POST" else None
    with pytest.raises(Act3dError, match=r"\ACannot write [^\n]*access was refused[^\n]*\Z"), run.locked():
        pass
    gcs.put("run/export/config.json", b"")
    with pytest.raises(Act3dError, match="overwrite its export"), run.locked():
        pass
