"""Rules that compare an answer with the annotated answers of its question."""

import re
import unicodedata
from collections.abc import Sequence

_ARTICLES = frozenset({"a", "an", "the"})
_STOP_LIST = "the a an is are was were of in on at to and or it its this that there be been with as for from"
_STOP_WORDS = frozenset(_STOP_LIST.split())
_ZERO_TO_TWENTY = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
_DIGITS = {word: str(number) for number, word in enumerate(_ZERO_TO_TWENTY.split())} | {"none": "0"}
_MIN_PREFIX_LENGTH = 3
_MIN_F1 = 0.67


def exact_match(answer: str, truths: Sequence[str]) -> bool:
    """Whether the answer equals an annotated one, apart from case, punctuation and articles."""
    words = _exact_words(answer)
    return bool(words) and any(words == _exact_words(truth) for truth in truths)


def released_match(answer: str, truths: Sequence[str]) -> bool:
    """The lenient rule of the paper's released scorer for ScanQA, SQA3D, MP3D and ARKit."""
    words = _released_words(answer)
    return any(_overlaps(words, _released_words(truth)) for truth in truths)


def _exact_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text.lower())
    # Marks (M) stay because Thai and Devanagari write vowels with them.
    spaced = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text)
    return [word for word in spaced.split() if word not in _ARTICLES]


def _released_words(text: str) -> list[str]:
    return [_DIGITS.get(word, word) for word in re.findall("[a-z0-9]+", text.lower())]


def _overlaps(answer: list[str], truth: list[str]) -> bool:
    if not answer or not truth:
        return False
    answer_set, truth_set = set(answer), set(truth)
    content = truth_set - _STOP_WORDS
    shorter, longer = sorted((" ".join(answer), " ".join(truth)), key=len)
    f1 = 2 * len(answer_set & truth_set) / (len(answer_set) + len(truth_set))
    return (
        (bool(content) and content <= answer_set)
        or f" {shorter} " in f" {longer} "
        or (len(shorter) >= _MIN_PREFIX_LENGTH and f" {shorter}" in f" {longer}")
        or f1 >= _MIN_F1
    )
