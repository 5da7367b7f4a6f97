import pytest

from act3d_jax.data.first_turn import extract_question
from act3d_jax.errors import Act3dError

WORDINGS = [
    # The shape of the release: a label, blank lines, and instructions before and after.
    "<image>\nYou start here — look. About 5.8 m x 8.2 m, 2.6 m tall. Explore, then answer.\n\n"
    "Question: {}\n\nThe <answer> tag takes 1-5 words — no more. Use <think> before it.",
    "<image>\nQuestion: {}\n\nGive at most five words.",
    "<image>\nRoom: 5.8 x 8.2 x 2.6 m. **Question:** {} Answer in 1 to 5 words.",
    "<image>\nThe room is 5.8 m by 8.2 m by 2.6 m. {} Be brief. Reply with one to five words.",
    "<image>\nWidth 5.8 m\nDepth 8.2 m\nHeight 2.6 m\n{}\n(1\u20135 words)",
    "<image>\nA 3D scan, x=5.8, y=8.2, z=2.6. Call render_view_tool to move.\n{}\nUse 1-5 words.",
]
QUESTIONS = [
    "What colour is the sofa?",
    "I stand 1.5 m from the door. A desk is on my left. What is behind me?",
    "Which is closer?\nA. bed\nB. lamp\nAnswer with the letter.",
    'Name the thing under the sign "EXIT."',
    "Is the box 0.5 x 0.5 x 1.0 m? Does its label have five words?",
]


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_question_is_found_whole(wording):
    assert [extract_question(wording.format(question)) for question in QUESTIONS] == QUESTIONS


def test_a_question_needs_no_question_mark_on_a_line_of_its_own():
    assert extract_question(WORDINGS[0].format("what is on the bed")) == "what is on the bed"


@pytest.mark.parametrize(
    "turn",
    [
        "<image>\nThis is a large room. What is in it? Use 1-5 words.",
        "<image>\nIn this 5.8 x 8.2 x 2.6 m room, what is red? Use 1-5 words.",
        "<image>\nQuestion:\n\nUse 1-5 words.",
        "<image>\nQuestion: What is red?\n\nSome instruction or other.",
    ],
)
def test_an_unclear_turn_is_refused(turn):
    with pytest.raises(Act3dError, match="cannot tell"):
        extract_question(turn)
