import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trimesh

from act3d_jax import Camera, Renderer, load_scene
from act3d_jax.errors import Act3dError
from act3d_jax.world import gl
from act3d_jax.world.camera import Lens, default_start
from tests.world.reference import WALLS, cast_frame, cluttered_room, painted_room, saved

SMALL = Renderer(Lens(64, 48))
NORTH = Camera((0, 0, 0), (0, 1, 0))


@pytest.fixture
def room(tmp_path):
    return saved(painted_room(), tmp_path / "room.ply")


def run_python(code, **environment):
    clean = {
        name: value for name, value in os.environ.items() if name not in ("DISPLAY", "PYOPENGL_PLATFORM")
    }
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=clean | environment, cwd=root, capture_output=True, text=True)


def test_pitfall_15_a_fresh_process_without_a_display_renders_and_reads_bounds(room):
    result = run_python(f"""
import sys
import act3d_jax, act3d_jax.world.pool
assert not {{"trimesh", "pyrender", "OpenGL"}} & set(sys.modules)
from act3d_jax import Camera, Renderer, load_scene
scene = load_scene({room!r})
frame = Renderer().render(scene, Camera(eye=(0, 0, 0), at=(1, 0, 0)))
print(frame.shape, frame.dtype, frame[240, 320].tolist(), scene.bounds.extents, "jax" in sys.modules)
""")
    assert (result.stdout, result.stderr) == ("(480, 640, 3) uint8 [255, 0, 0] (6.0, 8.0, 3.0) False\n", "")


@pytest.mark.parametrize("missing", ["EGL", "GL", "driver"])
def test_missing_libraries_give_the_install_command(room, missing):
    result = run_python(
        f"""
import ctypes
load = ctypes.CDLL.__init__
def load_others(self, name, *args, **kwargs):
    if str(name).removeprefix("lib").startswith({missing!r}):
        raise OSError("cannot open shared object file")
    load(self, name, *args, **kwargs)
ctypes.CDLL.__init__ = load_others
from act3d_jax import Camera, Renderer, load_scene
Renderer().render(load_scene({room!r}), Camera((0, 0, 0), (1, 0, 0)))
""",
        **({"__EGL_VENDOR_LIBRARY_FILENAMES": "none.json"} if missing == "driver" else {}),
    )
    assert "Act3dError" in result.stderr.splitlines()[-1]
    assert "apt-get install libegl1" in result.stderr.splitlines()[-1]


def test_pitfall_17_colours_orientation_and_depth_are_exact(room):
    frame, depth = Renderer().view(load_scene(room), Camera((0, -3, 0), (0, 0, 0)), depth=True)
    expected = [
        (240, 320, (0, 1, 0), 7.0),
        (240, 0, (-1, 0, 0), 3 * 500 / 319.5),
        (240, 639, (1, 0, 0), 3 * 500 / 319.5),
        (0, 320, (0, 0, 1), 1.5 * 500 / 239.5),
        (479, 320, (0, 0, -1), 1.5 * 500 / 239.5),
    ]
    for row, column, wall, metres in expected:
        assert tuple(frame[row, column]) == WALLS[wall]
        assert depth[row, column] == pytest.approx(metres, abs=1e-3)
    # Multisampling or lighting would add shades.
    assert len(np.unique(frame @ [65536, 256, 1])) == 5


def assert_matches_ray_cast(path, camera, lens):
    frame, depth = Renderer(lens).view(load_scene(path), camera, depth=True)
    mesh = trimesh.load_mesh(path, process=False)
    cast_colours, cast_depth = cast_frame(mesh, camera, lens.width, lens.height)
    # The rest are pixels whose centre lies on an edge.
    assert (frame == cast_colours).all(axis=-1).mean() > 0.98
    assert np.isclose(depth, cast_depth, rtol=3e-3).mean() > 0.98
    assert len(np.unique(frame.reshape(-1, 3), axis=0)) > 5


@pytest.mark.parametrize("lens", [Lens(64, 48), Lens(45, 71)])
@pytest.mark.parametrize(
    ("eye", "at"),
    [((0.3, -3.8, 0.4), (0, 1, 0)), ((-9, -7, 5), (0, 0, 0)), ((0.1, 0.2, 1.4), (0.1, 0.2, 0))],
)
def test_frames_match_a_ray_cast(tmp_path, lens, eye, at):
    assert_matches_ray_cast(saved(cluttered_room(), tmp_path / "room.ply"), Camera(eye, at), lens)


@pytest.mark.parametrize("name", ["3rscan_bathroom/mesh.refined.v2.rot.ply", "office_chairs.ply"])
def test_real_scans_match_a_ray_cast(sample_scenes, name):
    camera = default_start(load_scene(sample_scenes / name).bounds).move("turn_down")
    assert_matches_ray_cast(sample_scenes / name, camera, Lens(24, 18))


def test_a_real_textured_scan_has_its_blue_carpet_below_its_ceiling(sample_scenes):
    scene = load_scene(sample_scenes / "phone_room.glb")
    frame = SMALL.render(scene, default_start(scene.bounds)).astype(float)
    blueness = frame[..., 2] - frame[..., 0]
    assert blueness[-8:].mean() > 20 > 0 > blueness[:8].mean()


def test_scenes_upload_once_and_are_freed_with_their_last_reference(tmp_path, room, monkeypatch):
    uploaded = []
    upload = gl.pyrender.Primitive._add_to_context
    monkeypatch.setattr(gl.pyrender.Primitive, "_add_to_context", lambda p: (uploaded.append(p), upload(p)))
    scenes = [load_scene(room), load_scene(saved(cluttered_room(), tmp_path / "other.ply"))]
    for scene in scenes * 3:
        SMALL.render(scene, NORTH)
    del scene, scenes[1]
    SMALL.render(scenes[0], NORTH)
    assert [primitive._in_context() for primitive in uploaded] == [True, False]


def test_pitfall_16_two_renderers_work_from_several_threads(room):
    scene = load_scene(room)
    jobs = [(renderer, NORTH.move("turn_left", n)) for n in range(8) for renderer in (SMALL, Renderer())]
    with ThreadPoolExecutor(3) as threads:
        frames = list(threads.map(lambda job: job[0].render(scene, job[1]), jobs))
    for frame, (renderer, camera) in zip(frames, jobs, strict=True):
        assert frame.all(axis=-1).any()
        assert np.array_equal(frame, renderer.render(scene, camera))


def test_an_impossible_frame_size_is_refused_and_harms_no_later_frame(room):
    with pytest.raises(Act3dError, match="100000x2"):
        Renderer(Lens(100_000, 2)).render(load_scene(room), NORTH)
    assert tuple(SMALL.render(load_scene(room), NORTH)[24, 32]) == WALLS[0, 1, 0]
