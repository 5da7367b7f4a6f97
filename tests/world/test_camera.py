import math

import numpy as np
import pytest
from trimesh.transformations import rotation_matrix

from act3d_jax.errors import Act3dError
from act3d_jax.world.actions import ACTION_NAMES
from act3d_jax.world.camera import Bounds, Camera, Lens, default_start

UP = np.array([0.0, 0, 1])


@pytest.mark.parametrize("steps", range(1, 9))
@pytest.mark.parametrize("name", ACTION_NAMES)
def test_every_action_follows_the_formulas(name, steps):
    eye, at = np.array([1.0, -2, 1.5]), np.array([2.2, 0.3, 0.4])
    forward = (at - eye) / np.linalg.norm(at - eye)
    right = np.cross(forward, UP) / np.linalg.norm(np.cross(forward, UP))
    shifts = {"forward": forward, "backward": -forward, "right": 0.6 * right, "left": -0.6 * right}
    shifts |= {"up": 0.6 * UP, "down": -0.6 * UP}
    axes = {"turn_left": UP, "turn_right": -UP, "turn_up": right, "turn_down": -right}
    if name in shifts:
        expected = eye + steps * shifts[name], at + steps * shifts[name]
    else:
        expected = eye, eye + rotation_matrix(steps * 0.5236, axes[name])[:3, :3] @ (at - eye)
    moved = Camera(eye, at).move(name, steps)
    np.testing.assert_allclose((moved.eye, moved.at), expected, atol=1e-12)


def test_turns_go_the_way_they_are_named():
    north = Camera((0, 0, 0), (0, 1, 0))
    assert north.move("rotate_left", 3).at == pytest.approx((-1, 0, 0), abs=1e-5)
    assert north.move("look_up").at == pytest.approx((0, math.sqrt(0.75), 0.5), abs=1e-5)
    assert north.move("turn_left+3") == north.move("turn_left", 3)


@pytest.mark.parametrize("z", [1, -1])
def test_right_is_x_when_looking_straight_up_or_down(z):
    camera = Camera((0, 0, 0), (0, 0, z))
    assert camera.move("right").eye == (0.6, 0, 0)
    assert camera.move("turn_up").at == pytest.approx((0, -0.5 * z, math.sqrt(0.75) * z), abs=1e-5)


def test_any_sequences_give_the_same_hashable_camera():
    camera = Camera(np.array([1, 2, 3], np.float32), [0, 0, 0])
    assert {camera} == {Camera((1.0, 2.0, 3.0), (0.0, 0.0, 0.0))}
    assert {type(value) for value in camera.eye + camera.at} == {float}


@pytest.mark.parametrize(
    "eye", [(0, 0, 0), (math.nan, 0, 1), (math.inf, 0, 1), (1, 2), None, (10**400, 0, 0)]
)
def test_a_bad_pose_is_refused(eye):
    with pytest.raises(Act3dError, match="eye"):
        Camera(eye, (0, 0, 0))


def test_an_unknown_action_is_refused():
    with pytest.raises(Act3dError, match=r"jump.*turn_left"):
        Camera((0, 0, 0), (1, 0, 0)).move("jump")


def test_clamping_keeps_the_view_direction():
    bounds = Bounds((0, 0, 0), (4, 5, 3))
    assert Camera((9, -3, 1), (9, -2, 0)).clamped(bounds) == Camera((5, -1, 1), (5, 0, 0))
    inside = Camera((4.9, -0.9, 1), (20, 0, 0))
    assert inside.clamped(bounds) == inside


def test_the_default_start_looks_at_the_centre():
    assert default_start(Bounds((0, 10, 0), (4, 20, 3))) == Camera((2, 12, 1.5), (2, 15, 1.5))
    assert default_start(Bounds((0, 1, 0), (4, 1, 3))) == Camera((2, 0, 1.5), (2, 1, 1.5))


def test_the_focal_length_scales_with_the_width():
    assert (Lens().focal, Lens(64, 48).focal) == (500, 50)
    with pytest.raises(Act3dError, match="0x48"):
        Lens(0, 48)
