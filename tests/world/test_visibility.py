import itertools

import numpy as np
import pytest

from act3d_jax import Camera, Renderer, load_scene
from act3d_jax.world.camera import Lens
from act3d_jax.world.visibility import sees_any_box
from tests.world.reference import camera_rows, cast, cluttered_room, saved

LENS = Lens()
NORTH = Camera((0, 0, 0), (0, 1, 0))


@pytest.mark.parametrize(
    ("box", "wall", "seen"),
    [
        ((0, 2.29, 0, 0, 0, 0), 2, True),
        ((0, 2.31, 0, 0, 0, 0), 2, False),
        # 0.28 m behind the wall, but 0.33 m along the ray.
        ((1.4, 2.28, 0, 0, 0, 0), 2, False),
        ((0, 3, 0, 0.1, 1.6, 0.1), 2, True),
        ((0, 500, 0, 1, 1, 1), np.inf, True),
        ((0, 0.04, 0, 0, 0, 0), 2, False),
        ((0, -1, 0, 0, 0, 0), 2, False),
        ((-0.641, 1, 0, 0, 0, 0), 2, False),
        ((0, 1, -0.479, 0, 0, 0), 2, True),
        ((0, 1, -0.48, 0, 0, 0), 2, False),
    ],
)
def test_the_thresholds(box, wall, seen):
    assert sees_any_box([box], NORTH, LENS, np.full((480, 640), wall, np.float32)) == seen


def test_one_box_is_enough_and_none_is_not():
    depth = np.full((480, 640), np.inf, np.float32)
    assert sees_any_box([(0, -5, 0, 1, 1, 1), (0, 5, 0, 1, 1, 1)], NORTH, LENS, depth)
    assert not sees_any_box([], NORTH, LENS, depth)


def cast_at_box(triangles, camera, box):
    """Whether any of the box's points is in the frame, and whether any is also unhidden."""
    offsets = np.array([(0, 0, 0), *itertools.product((-0.5, 0.5), repeat=3)])
    rays = box[:3] + offsets * box[3:] - camera.eye
    x, y, z = camera_rows(camera) @ rays.T
    framed = (z > 0.05) & (abs(500 * x / z) < 320) & (abs(500 * y / z) < 240)
    lengths = np.linalg.norm(rays, axis=1)
    _, hits = cast(triangles, camera.eye, rays / lengths[:, None])
    return framed.any(), (framed & (hits >= lengths - 0.3)).any()


def test_grounding_agrees_with_a_ray_cast(tmp_path):
    mesh, rng = cluttered_room(), np.random.default_rng(1)
    scene = load_scene(saved(mesh, tmp_path / "room.ply"))
    results = []
    for _ in range(10):
        camera = Camera(rng.uniform(-1, 1, 3) * (2.5, 3.5, 1), rng.uniform(-1, 1, 3))
        depth = Renderer().view(scene, camera, depth=True).depth
        for box in rng.uniform((-3, -4, -1.5, 0.1, 0.1, 0.1), (3, 4, 1.5, 0.6, 0.6, 0.6), (100, 6)):
            ours = sees_any_box([tuple(box)], camera, LENS, depth)
            results.append((*cast_at_box(np.asarray(mesh.triangles), camera, box), ours))
    framed, expected, ours = np.array(results).T
    assert min(expected.sum(), (framed & ~expected).sum()) > 50
    # A point within half a pixel of an outline may go either way.
    assert (expected != ours).sum() <= 3
