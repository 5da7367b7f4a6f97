import subprocess
import sys

import pytest

from act3d_jax.errors import Act3dError
from act3d_jax.learning.preflight import check_rollout
from act3d_jax.model.published import published_architecture
from tests.support.commands import SHORT_RUN, command, settings
from tests.support.ours import mesh_of

HANGING = """
import time
from act3d_jax.learning import preflight
from act3d_jax.model.published import published_architecture
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime.mesh import make_mesh

preflight.ROLLOUT_SECONDS = 0.1
Sampler.run = lambda *_: time.sleep(60)
preflight.check_rollout(published_architecture("9B"), make_mesh(), "callback")
"""


def test_broken_callbacks_are_named_with_a_way_out_that_works(monkeypatch):
    def unsupported(*_):
        raise RuntimeError("UNIMPLEMENTED: host transfers")

    monkeypatch.setattr("act3d_jax.rollout.sampler.io_callback", unsupported)
    with pytest.raises(Act3dError, match=r"host transfers\n.*rollout\.driver=host"):
        check_rollout(published_architecture("9B"), mesh_of(2, 2), "callback")
    check_rollout(published_architecture("9B"), mesh_of(2, 2), "host")


def test_a_rollout_that_hangs_ends_the_process():
    done = subprocess.run([sys.executable, "-c", HANGING], capture_output=True, text=True, timeout=50)
    assert done.returncode == 1 and "rollout.driver=host" in done.stderr


def test_a_mesh_that_does_not_render_stops_the_run_before_its_weights_are_read(short_run, tmp_path):
    (tmp_path / "room.ply").write_text("ply\nnot really")
    (tmp_path / "questions.jsonl").write_text(
        '{"qid": 1, "question": "What?", "answers": ["red"], "mesh_path": "room.ply"}'
    )
    data = settings(data__root=tmp_path, data__grpo="questions.jsonl", eval__questions="questions.jsonl")
    data += settings(procedural__rooms=0, sft__steps=0, model__path=short_run / "checkpoints/template")
    printed = command("train", *SHORT_RUN, *data, f"--workdir={tmp_path}/run", fails=True)
    assert "room.ply" in printed.splitlines()[-1]
