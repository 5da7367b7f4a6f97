import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from act3d_jax.world.actions import ACTION_NAMES, Action, parse_action

ALL_ACTIONS = [Action(name, steps) for name in ACTION_NAMES for steps in range(1, 9)]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


def test_all_80_actions_round_trip():
    assert len(set(ALL_ACTIONS)) == 80
    for action in ALL_ACTIONS:
        assert parse_action(action.label) == parse_action(action.name, action.distance) == action
        assert len(str(action.distance)) <= 3
    assert [str(Action(name, 3).distance) for name in ("left", "turn_up", "forward")] == ["1.8", "90", "3"]


@pytest.mark.parametrize(
    ("name", "distance", "label"),
    [
        ("turn_left", 45, "turn_left+2"),
        ("turn_left", 75, "turn_left+2"),
        ("rotate_left", 90, "turn_left+3"),
        (" Look-Down ", "60", "turn_down+2"),
        ("move forward", 2.6, "forward+3"),
        ("back+4", 1, "backward+4"),
        ("up+0", None, "up"),
        pytest.param("up+" + "9" * 5000, None, "up+8", id="huge-count"),
        pytest.param("left", 10**400, "left+8", id="huge-distance"),
        ("left", math.inf, "left+8"),
        *[("left", junk, "left") for junk in (None, -3, 0.01, math.nan, "far", True, [2])],
    ],
)
def test_names_and_distances(name, distance, label):
    assert parse_action(name, distance).label == label


@pytest.mark.parametrize("name", ["jump", "", "left+", "left+two", "left+²", None, 3, ["left"]])
def test_unknown_names(name):
    assert parse_action(name, 1) is None


@given(st.sampled_from(ACTION_NAMES) | JSON, JSON)
def test_any_json_gives_an_action_or_none(name, distance):
    assert parse_action(name, distance) in [None, *ALL_ACTIONS]
