"""The bare question inside a released first turn: image, room extents, question, request for 1 to 5 words."""

import re

from act3d_jax.errors import Act3dError

_LABEL = re.compile(r"\bquestion\s*:\**", re.IGNORECASE)
_EXTENTS = re.compile(r"(?:\d+\.\d\D{1,60}){2}\d+\.\d")
_REQUEST = re.compile(r"\b(?:5|five)[\s-]+words?\b", re.IGNORECASE)
_SENTENCE = re.compile(r"""\S.*?(?:(?<=[.?!])["')]*(?=\s)|$)""", re.MULTILINE)
# Instructions that may stand beside the question. SQA3D's situations are statements too, so these are narrow.
_HOW_TO_EXPLORE = re.compile(
    r"render_view_tool|\b(?:the|your) (?:camera|tool) (?:to|before)\b|\b(?:then|before you) answer\b"
    r"|\bbefore answering\b|\b(?:current|starting) (?:camera )?view\b",
    re.IGNORECASE,
)
_HOW_TO_ANSWER = re.compile(
    r"<answer>|<think>|\b(?:be|answer|reply|respond) (?:brief|concise)|\bkeep .*\b(?:short|brief)",
    re.IGNORECASE,
)


def extract_question(turn: str) -> str:
    text = turn.replace("<image>", "", 1)
    start = _question_start(text)
    sentences = list(_SENTENCE.finditer(text, start or 0))
    if not _LABEL.search(text):
        while sentences and _is_instruction(sentences[0], _HOW_TO_EXPLORE):
            sentences.pop(0)
    requests = [index for index, sentence in enumerate(sentences) if _REQUEST.search(sentence[0])]
    if requests:
        del sentences[requests[-1] :]
    while sentences and _is_instruction(sentences[-1], _HOW_TO_ANSWER):
        sentences.pop()
    question = text[sentences[0].start() : sentences[-1].end()].strip() if sentences else ""

    unsure_of_start = start is None and len(sentences) > 1
    unsure_of_end = not requests and "\n\n" in question
    if not question or unsure_of_start or unsure_of_end:
        raise Act3dError(
            f"cannot tell which part of the first user turn is the question: {turn[:400]!r}. Expected the "
            "room's extents or a 'Question:' label, then the question, then a request for 1 to 5 words."
        )
    return question


def _question_start(text: str) -> int | None:
    """Just after the label, else after the sentence that ends the extents."""
    if label := _LABEL.search(text):
        return label.end()
    if extents := _EXTENTS.search(text):
        return next(match.end() for match in _SENTENCE.finditer(text) if match.end() >= extents.end())
    return None


def _is_instruction(sentence: re.Match[str], wording: re.Pattern[str]) -> bool:
    return "?" not in sentence[0] and wording.search(sentence[0]) is not None
