import pytest

from act3d_jax.scoring.matching import exact_match, released_match


@pytest.mark.parametrize(
    ("answer", "truths", "expected"),
    [
        ("  The Dark-Brown   chair. ", ["a dark brown chair"], True),
        ("trash_can", ["trash can"], True),
        ("brown", ["dark brown", "brown"], True),
        ("none", ["None"], True),
        ("brown", ["dark brown"], False),
        ("brown dark", ["dark brown"], False),
        ("two", ["2"], False),
        ("other", ["another"], False),
        ("the", ["the"], False),
        ("", [""], False),
        ("red", [], False),
        ("椅子。", ["椅子"], True),
        ("2 椅子", ["2 桌子"], False),
        ("СТУЛ", ["стул"], True),
        ("cafe\u0301", ["caf\u00e9"], True),
        ("काला", ["कीला"], False),
    ],
)
def test_exact_match(answer, truths, expected):
    assert exact_match(answer, truths) is expected


@pytest.mark.parametrize(
    ("answer", "truth", "expected"),
    [
        # Number words.
        ("Twenty!", "20", True),
        ("0", "zero", True),
        ("none", "0", True),
        ("thirty", "30", False),
        # Every content word of the truth is in the answer.
        ("couch has it by left", "left of the couch", True),
        ("couch has it by right", "left of the couch", False),
        ("red", "on it", False),
        # One holds the other as whole words.
        ("of", "left of the couch", True),
        ("he is in there", "in", True),
        ("1", "12", False),
        # One starts a word of the other.
        ("two books", "book", True),
        ("rec", "long rectangle", True),
        ("re", "long rectangle", False),
        ("chair", "armchair", False),
        # F1 of 0.75, then of two thirds, which falls just short.
        ("big old red chair", "chair big old blue", True),
        ("big red chair", "chair big blue", False),
        # Nothing to compare.
        ("", "", False),
        ("?", "red", False),
        ("red", "?", False),
        ("椅子", "椅子", False),
    ],
)
def test_released_match_against_any_truth(answer, truth, expected):
    assert released_match(answer, ["xylophone", truth]) is expected
