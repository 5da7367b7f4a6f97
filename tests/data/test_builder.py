import importlib.util
import subprocess
import sys
from dataclasses import replace

import pytest
import trimesh

from act3d_jax.data.builder import Act3dRecords, build_dataset, fingerprint
from act3d_jax.episode.records import Question, Step, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Bounds, Camera


def trajectories(root="/data"):
    bounds = Bounds((0, -1e-300, 0), (1 / 7, 2, 3))
    made = [Trajectory(Question("bare", "Où?\n", (), f"{root}/scans_2/a.ply"), (), "", "none", 0)]
    for n in range(20):
        start = Camera((0.1 + 0.2, n / 3, 1.5), (1, 1, 1))
        question = Question(
            f"q{-n}", "Q?", ("a", "b"), f"{root}/scans/{n}.ply", start, bounds, ((n / 9,) * 6,)
        )
        made.append(Trajectory(question, (Step("Look.", "turn_left+3"),) * n, "Seen.", "a"))
    return made


@pytest.mark.parametrize("records", [trajectories(), [trajectory.question for trajectory in trajectories()]])
def test_records_come_back_equal_and_in_order(tmp_path, records):
    assert list(build_dataset(records, tmp_path)) == records


def test_files_are_reused_when_the_root_moves_but_not_when_the_data_changes(tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.array_record*")}

    build_dataset(trajectories(), tmp_path)
    written = files()
    assert list(build_dataset(trajectories("/mnt/other"), tmp_path)) == trajectories("/mnt/other")
    assert files() == written
    changed = [*trajectories()[:-1], replace(trajectories()[-1], answer="b")]
    assert list(build_dataset(changed, tmp_path)) == changed
    assert len(files()) == 2


def test_the_fingerprint_follows_content_and_order():
    first, second = (trajectory.question for trajectory in trajectories()[1:3])
    other_mesh = replace(second, mesh_path="/data/scans/other.ply")
    variants = [[first, second], [second, first], [first], [first, other_mesh]]
    assert len({fingerprint(records) for records in variants}) == len(variants)
    assert fingerprint(trajectories("/a")) == fingerprint(trajectories("/b/c"))


def test_another_host_may_finish_the_same_build_first(tmp_path, monkeypatch):
    shards = Act3dRecords._shard_iterators_per_split

    def overtaken(builder, dl_manager):
        monkeypatch.undo()
        build_dataset(trajectories(), tmp_path)
        return shards(builder, dl_manager)

    monkeypatch.setattr(Act3dRecords, "_shard_iterators_per_split", overtaken)
    assert list(build_dataset(trajectories(), tmp_path)) == trajectories()


def test_impossible_builds_are_explained(tmp_path):
    with pytest.raises(Act3dError, match="no records"):
        build_dataset([], tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(Act3dError, match="Cannot write"):
        build_dataset(trajectories(), tmp_path / "file")


BUILD_OFFLINE = """
import os, pathlib, sys

def stop_before_any_traffic(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os._exit(3)  # TFDS would swallow an exception.

sys.addaudithook(stop_before_any_traffic)
from act3d_jax.data.builder import build_dataset
from act3d_jax.episode.records import Question

print(build_dataset([Question("a", "Q?", ("b",), "/a.ply")], pathlib.Path(sys.argv[1]))[0].qid)
"""


def test_a_build_is_silent_and_offline(tmp_path):
    result = subprocess.run([sys.executable, "-c", BUILD_OFFLINE, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "a\n", "")


def test_pitfall_25_a_record_becomes_a_frame_without_tensorflow(tmp_path):
    from act3d_jax import Renderer, load_scene

    assert importlib.util.find_spec("tensorflow") is None
    box = trimesh.creation.box()
    box.visual.vertex_colors = (255, 0, 0, 255)
    box.export(tmp_path / "box.ply")
    question = Question("a", "Colour?", ("red",), str(tmp_path / "box.ply"), Camera((-3, 0, 0), (0, 0, 0)))
    [record] = build_dataset([question], tmp_path / "datasets")
    frame = Renderer().render(load_scene(record.mesh_path), record.start)
    assert frame[240, 320].tolist() == [255, 0, 0]
    assert frame[0, 0].tolist() == [0, 0, 0]
