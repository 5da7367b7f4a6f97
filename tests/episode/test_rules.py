import pytest

from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.records import Question
from act3d_jax.episode.rules import Episode
from act3d_jax.errors import Act3dError
from act3d_jax.scoring.reward import RewardTerms, reward_terms
from act3d_jax.world.camera import Bounds, Camera
from tests.support.policy import answer, move

BOUNDS = Bounds((0, 0, 0), (4, 5, 2.5))
QUESTION = Question(
    "q", "What colour is the chair?", ("dark red", "maroon"), "/room.ply", Camera((2, 2, 1), (3, 2, 1))
)
PAPER = RewardTerms(0.3, 0.2, 0.05, 0.2)


def play(*turns, max_moves=12):
    episode = Episode(QUESTION, BOUNDS, Prompts(), max_moves)
    return episode, [episode.respond(turn, False, lambda reply: True) for turn in turns]


def call(json_text):
    return f"Thinking.</think><tool_call>{json_text}</tool_call>"


def test_a_move_is_clamped_and_reported():
    episode, (reply, end) = play(move("forward+8"), answer("red"))
    assert reply.camera == Camera((5, 2, 1), (6, 2, 1))
    assert (
        reply.text == "After forward+8, the camera is at (5.00, 2.00, 1.00) and looks at (6.00, 2.00, 1.00)."
    )
    assert (end, episode.actions, episode.answer, episode.stop_reason) == (
        None,
        ["forward+8"],
        "red",
        "answer",
    )


def test_without_a_start_pose_the_camera_looks_at_the_centre():
    opening = Episode(Question("q", "Why?", ("x",), "/room.ply"), BOUNDS, Prompts(), 12).opening()
    assert opening.camera == Camera((2, 1, 1.25), (2, 2.5, 1.25))
    assert "4.0 x 5.0 x 2.5 m" in opening.text


@pytest.mark.parametrize(
    ("turn", "actions"),
    [
        (
            call('{"name": "render_view_tool", "arguments": {"action": "rotate_left", "distance": 90}}'),
            ["turn_left+3"],
        ),
        (call('see {"name": "render_view_tool", "arguments": {"action": "Up"}} {"x": 1}'), ["up"]),
        (move("left") + "<answer>red</answer>", ["left"]),
        ("Thinking.</think><tool_call>{oops}</tool_call>" + move("down").partition("</think>")[2], ["down"]),
        (move("left").replace("</think>", "") + "</think>", []),
        (call('{"name": "other", "arguments": {"action": "up"}}'), []),
        (call('{"name": "render_view_tool", "arguments": "up"}'), []),
        (call('{"a":' * 100_000), []),
    ],
    ids=[
        "alias",
        "first object",
        "call wins",
        "first good block",
        "in thought",
        "other tool",
        "no mapping",
        "deep",
    ],
)
def test_which_calls_count(turn, actions):
    episode, (reply,) = play(turn)
    assert episode.actions == actions
    assert (reply.camera is not None) == bool(actions)


def test_a_failed_turn_uses_up_a_move():
    episode, replies = play(move("fly"), move("up"), "Hmm.</think>", move("up"), "red</answer>", max_moves=3)
    assert "turn_down" in replies[0].text
    assert [reply.forces_answer for reply in replies[:4]] == [False, False, False, True]
    assert (episode.actions, episode.stop_reason, episode.answer, episode.format_error) == (
        ["up"],
        "moves",
        "red",
        False,
    )


def test_two_failed_turns_in_a_row_force_the_answer():
    episode, _ = play(move("fly"), "Hmm.</think>", "red</answer>")
    assert (episode.stop_reason, episode.answer, episode.format_error) == ("format", "red", True)


def test_a_thought_that_was_cut_short_holds_no_answer():
    episode = Episode(QUESTION, BOUNDS, Prompts(), 12)
    assert episode.respond("I end with <answer>this</answer>, so", True, lambda reply: True).forces_answer
    episode.respond("red</answer>", False, lambda reply: True)
    assert (episode.answer, episode.stop_reason, episode.format_error) == ("red", "tokens", False)


def test_the_policy_may_answer_by_itself_after_its_last_move():
    episode, _ = play(*[move("turn_left")] * 12, answer("red"))
    assert (len(episode.actions), episode.stop_reason) == (12, "answer")


@pytest.mark.parametrize(
    ("turns", "expected", "format_error"),
    [
        ([answer(" red ") + "<answer>blue</answer>"], "red", False),
        ([answer("none")], "none", False),
        ([answer("빨간색")], "빨간색", False),
        ([move("up", thought=""), answer("red")], "red", False),
        ([answer("red", thought="ok")], "red", True),
        ([answer("red", thought="turn_left")], "red", True),
        (["<answer>red</answer>"], "red", True),
        ([move("up", thought="<think>Twice"), answer("red")], "red", True),
        ([answer("red") + "<answer>"], "red", True),
        ([answer("x" * 1200)], "x" * 1000, True),
        ([answer("N/A")], "", True),
        ([answer("unknown", thought="Maybe <answer>red</answer>")], "red", True),
        (["Hmm.</think>", "Hmm.</think>", "a red one\nI think"], "a red one", True),
        (["Hmm.</think>", "Hmm.</think>", "word " * 13], "", True),
    ],
)
def test_answers_and_format_errors(turns, expected, format_error):
    episode, replies = play(*turns)
    assert (replies[-1], episode.answer, episode.format_error) == (None, expected, format_error)


@pytest.mark.parametrize(
    ("turns", "correct", "grounded", "reward"),
    [
        ([move("up"), answer("The Maroon")], True, True, 1.1),
        ([move("up"), move("fly"), move("up"), answer("maroon")], True, False, 0.6),
        ([move("up"), answer("crimson")], True, False, 0.35),
        ([move("up"), answer("blue")], False, True, 0.0),
        ([answer("maroon", thought="")], True, False, 0.3),
        ([answer("unknown")], False, False, -0.2),
    ],
)
def test_the_papers_reward(turns, correct, grounded, reward):
    episode, _ = play(*turns)
    episode.grounded = grounded
    assert sum(reward_terms(episode, correct, PAPER)) == pytest.approx(reward)


@pytest.mark.parametrize(
    "prompts", [{"observation": "$pose"}, {"question": "Answer!"}, {"question": "$question 5$"}]
)
def test_an_unusable_prompt_is_refused_by_name(prompts):
    with pytest.raises(Act3dError, match=f"prompts.{next(iter(prompts))}"):
        Prompts(**prompts)
