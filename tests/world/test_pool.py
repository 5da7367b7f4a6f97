import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trimesh

from act3d_jax import Camera, Renderer, load_scene
from act3d_jax.errors import Act3dError
from act3d_jax.world import worker_process
from act3d_jax.world.camera import Bounds, Lens
from act3d_jax.world.pool import RenderPool
from act3d_jax.world.worker import SceneCache, resident_bytes
from tests.world.reference import cluttered_room, painted_room, saved

pytestmark = pytest.mark.timeout(120)

LENS = Lens(64, 48)
CAMERAS = [Camera((index / 100, -3.5, 0.25), (0, 0, 0)) for index in range(100)]


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms")
    return [saved(cluttered_room(seed), folder / f"room{seed}.ply") for seed in range(3)]


@pytest.fixture(scope="module")
def pool():
    with RenderPool(LENS, workers=1, scene_cache_mb=24, frame_cache_mb=1) as pool:
        yield pool


def process_of(pool):
    return pool._workers[0]._process


def direct(path, camera):
    return Renderer(LENS).view(load_scene(path), camera, depth=True)


def test_pitfall_16_a_pool_started_after_jax_and_opengl_matches_one_process(rooms):
    import jax.numpy as jnp

    jnp.ones(3).sum().block_until_ready()
    jobs = [(path, camera) for camera in CAMERAS[:30] for path in rooms]
    expected = [direct(*job) for job in jobs]
    with RenderPool(LENS, workers=2) as pool, ThreadPoolExecutor(4) as threads:
        futures = list(threads.map(lambda job: pool.view(*job, depth=True), jobs))
        for future, view in zip(futures, expected, strict=True):
            np.testing.assert_equal(future.result(), view)
        assert "jaxlib" not in Path(f"/proc/{process_of(pool).pid}/maps").read_text()


def test_duplicates_share_a_future_and_then_a_read_only_array(pool, rooms):
    process_of(pool).send_signal(signal.SIGSTOP)
    first = pool.view(rooms[0], CAMERAS[1])
    nearly = Camera(np.add(CAMERAS[1].eye, 1e-13), CAMERAS[1].at)
    second = pool.view(rooms[0], nearly)
    process_of(pool).send_signal(signal.SIGCONT)
    assert first is second
    assert not first.cancel()
    frame, depth = first.result()
    assert pool.view(rooms[0], nearly).result(timeout=0).frame is frame
    assert depth is None
    assert not frame.flags.writeable
    assert not pool.view(rooms[0], nearly, depth=True).result().depth.flags.writeable


def test_rounding_does_not_roll_a_view_that_just_passed_the_vertical(pool, rooms):
    camera = Camera((0.1, 0.2, 1.4), (0.47, 0.93, 1.4)).move("turn_down", 3)
    frame = pool.view(rooms[0], camera).result().frame
    assert (frame == direct(rooms[0], camera).frame).all(axis=-1).mean() > 0.99


def test_the_frame_cache_drops_the_least_recently_used(pool, rooms):
    kept, dropped = (pool.view(rooms[1], camera).result().frame for camera in CAMERAS[:2])
    # Over 2 MB of views pass through a cache of 1 MB.
    for camera in CAMERAS:
        pool.view(rooms[2], camera, depth=True).result()
        assert pool.view(rooms[1], CAMERAS[0]).result().frame is kept
    again = pool.view(rooms[1], CAMERAS[1]).result().frame
    assert again is not dropped
    assert np.array_equal(again, dropped)


def test_a_bad_mesh_fails_alone_and_is_not_remembered(pool, rooms, tmp_path):
    late = str(tmp_path / "late.ply")
    bad, good = pool.view(late, CAMERAS[0]), pool.view(rooms[0], CAMERAS[50])
    for future in (bad, pool.bounds(late)):
        with pytest.raises(Act3dError, match=r"late\.ply does not exist"):
            future.result()
    assert good.result().frame.any()
    saved(painted_room(), late)
    assert pool.bounds(late).result() == Bounds((-3, -4, -1.5), (3, 4, 1.5))
    assert pool.bounds(late).done()


def test_evicted_scenes_give_their_memory_back(pool, tmp_path):
    def resident_mb():
        return int(Path(f"/proc/{process_of(pool).pid}/statm").read_text().split()[1]) * 4096 / 2**20

    sphere = saved(trimesh.creation.icosphere(6), tmp_path / "sphere.ply")
    assert resident_bytes(load_scene(sphere)) > 8 * 2**20
    sizes = []
    for index in range(25):
        (tmp_path / f"{index}.ply").symlink_to(sphere)
        pool.view(str(tmp_path / f"{index}.ply"), CAMERAS[0]).result()
        sizes.append(resident_mb())
    # Keeping the last twenty would take 160 MB.
    assert sizes[-1] - sizes[4] < 30


def test_the_scene_cache_bounds_tiny_scenes_and_still_serves_an_oversized_one(rooms, tmp_path):
    tiny = SceneCache(100_000)
    for index in range(20):
        tiny[saved(painted_room(), tmp_path / f"{index}.ply")]
    assert 1 < len(tiny) < 10
    assert len(tiny) + len(tiny.evicted) == 20
    none = SceneCache(0)
    assert none[rooms[0]] is none[rooms[0]]


def test_a_worker_ignores_ctrl_c(pool, rooms):
    pool.view(rooms[0], CAMERAS[60]).result()
    before = process_of(pool)
    before.send_signal(signal.SIGINT)
    before.send_signal(signal.SIGTERM)
    pool.view(rooms[0], CAMERAS[61]).result()
    assert process_of(pool) is before


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stalled_worker_is_replaced_and_no_request_is_lost(pool, rooms, fault):
    cameras = [camera.move("up", int(fault) / 100) for camera in CAMERAS[:5]]
    pool.view(rooms[1], cameras[0]).result()
    before = process_of(pool)
    # Only this worker gets the short timeout: its replacement needs time to start.
    pool._workers[0]._socket.settimeout(0.2)
    before.send_signal(fault)
    futures = [pool.view(rooms[1], camera) for camera in cameras]
    for future, camera in zip(futures, cameras, strict=True):
        assert np.array_equal(future.result().frame, direct(rooms[1], camera).frame)
    assert before.returncode == -signal.SIGKILL


def test_repeated_stalls_fail_with_the_name_of_the_mesh(rooms):
    # No worker can start this quickly.
    with RenderPool(LENS, workers=1, timeout=0.001) as pool, pytest.raises(Act3dError) as raised:
        pool.view(rooms[0], CAMERAS[0]).result()
    assert f"{rooms[0]} failed 3 times. The last worker gave no answer" in str(raised.value)


def test_a_request_that_kills_workers_fails_without_its_batch(monkeypatch):
    all_submitted = threading.Event()
    batches = []

    def exchange(_, requests):
        all_submitted.wait()
        batches.append([path for path, _, _ in requests])
        if "poison" in batches[-1]:
            raise worker_process.WorkerLost("died with status -11")
        return [Bounds((0, 0, 0), (1, 1, 1))] * len(requests), []

    monkeypatch.setattr(worker_process.WorkerProcess, "exchange", exchange)
    with RenderPool(LENS, workers=1) as pool:
        futures = {path: pool.bounds(path) for path in ("first", "second", "poison", "last")}
        all_submitted.set()
        assert [path for path, future in futures.items() if future.exception()] == ["poison"]
    assert any("poison" in batch and len(batch) > 1 for batch in batches)


def test_closing_fails_waiting_requests_and_stops_the_workers(rooms):
    with RenderPool(LENS, workers=1) as pool:
        process_of(pool).send_signal(signal.SIGSTOP)
        futures = [pool.view(rooms[0], camera) for camera in CAMERAS]
    assert all("closed" in str(future.exception(timeout=0)) for future in futures)
    assert process_of(pool).returncode is not None
    with pytest.raises(Act3dError, match="closed"):
        pool.bounds(rooms[0])
    with pytest.raises(Act3dError, match="at least one worker"):
        RenderPool(LENS, workers=0)


def test_workers_skip_the_parents_script_and_die_with_it(rooms, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import os
from act3d_jax.world.camera import Lens
from act3d_jax.world.pool import RenderPool
print("started", flush=True)
print(RenderPool(Lens(), 1).bounds({rooms[0]!r}).result().low[1], flush=True)
os.kill(os.getpid(), 9)
""")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    # The worker inherits the pipes, so this returns only once it has gone too.
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("started\n-4.0\n", "")
