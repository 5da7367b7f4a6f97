"""Rows of the ACT3D release, turned into our own rows."""

import re

from act3d_jax.data.files import Row
from act3d_jax.data.first_turn import extract_question
from act3d_jax.data.mmscan import ANSWER_PLACEHOLDER, QUESTION_PLACEHOLDER, MMScan
from act3d_jax.data.rows import Answers, CheckedRow, Text
from act3d_jax.errors import Act3dError

_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_REPLY_START = re.compile(r"<tool_call>|<answer>")


class _RlRow(CheckedRow):
    index: Text
    data_source: str = ""
    question: str = ""
    answers: Answers = ()
    ground_truth: str = ""
    mmscan_id: str = ""


class _Message(CheckedRow):
    role: str
    content: str


class _SftRow(CheckedRow):
    messages: list[_Message]
    actions: list[str]
    src: str = ""
    mmscan_id: str = ""


def is_rl_row(row: Row) -> bool:
    return "index" in row and "qid" not in row


def is_sft_row(row: Row) -> bool:
    return "messages" in row and "steps" not in row


def from_rl_row(row: Row, mmscan: MMScan, *, source_in_qid: bool) -> Row:
    released = _RlRow.model_validate(row)
    if released.mmscan_id:
        question, answer = mmscan.question_and_answer(released.mmscan_id)
        answers = (answer,)
    else:
        question, answers = released.question, released.answers or released.ground_truth
        _refuse_placeholders(question)
    qid = f"{released.data_source}/{released.index}" if source_in_qid else released.index
    return row | {"qid": qid, "question": question, "answers": answers, "source": released.data_source}


def from_sft_row(row: Row, mmscan: MMScan) -> Row:
    released = _SftRow.model_validate(row)
    messages = [message for message in released.messages if message.role != "system"]
    for message in messages:
        if released.mmscan_id:
            message.content = mmscan.fill(message.content, released.mmscan_id)
        _refuse_placeholders(message.content)
    if not messages or messages[0].role != "user" or messages[-1].role != "assistant":
        raise Act3dError("messages must run from a user turn to an assistant turn.")

    *turns, (thought, reply) = (_split_turn(turn.content) for turn in messages if turn.role == "assistant")
    answer = _ANSWER.search(reply)
    if answer is None:
        raise Act3dError("the last assistant turn has no <answer>...</answer>.")
    return row | {
        "question": extract_question(messages[0].content),
        "answers": (answer[1],),
        "source": released.src,
        "steps": _steps(turns, released.actions),
        "thought": thought,
        "answer": answer[1],
        "max_moves": len(released.actions) if _was_made_to_answer(messages) else None,
    }


def _split_turn(content: str) -> tuple[str, str]:
    """The thought, and what follows it. The opening tag may have been the prompt's."""
    thought, closed, reply = content.rpartition("</think>")
    if not closed:
        thought = _REPLY_START.split(content, maxsplit=1)[0]
    return thought.removeprefix("<think>"), reply


def _steps(turns: list[tuple[str, str]], actions: list[str]) -> list[Row]:
    if len(turns) != len(actions):
        # A turn without a call got a reminder, and has no entry in `actions`.
        turns = [(thought, reply) for thought, reply in turns if "<tool_call>" in reply]
    if len(turns) != len(actions):
        raise Act3dError(f"actions lists {len(actions)} moves, but messages holds {len(turns)} tool calls.")
    return [{"thought": thought, "action": name} for (thought, _), name in zip(turns, actions, strict=True)]


def _was_made_to_answer(messages: list[_Message]) -> bool:
    """The demand for an answer is a user turn without a view that replies to no assistant turn."""
    if len(messages) < 3:
        return False
    before, demand = messages[-3:-1]
    return before.role != "assistant" and demand.role == "user" and "<image>" not in demand.content


def _refuse_placeholders(text: str) -> None:
    if QUESTION_PLACEHOLDER in text or ANSWER_PLACEHOLDER in text:
        raise Act3dError("the text holds an MMScan placeholder, but mmscan_id is empty.")
