import json
from dataclasses import replace

import pytest

from act3d_jax.data.readers import read_questions, read_trajectories
from act3d_jax.episode.records import Question, Step, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Bounds, Camera
from tests.support.released import write_parquet, write_released_rl, write_released_sft

SCENE = {
    "scene_id": "scene0011_00",
    "mesh_path": "scannet/scans/scene0011_00/scene0011_00_vh_clean_2.ply",
    "start_eye": [1.0, 2.0, 1.5],
    "start_at": [2.5, 2.0, 1.25],
    "mmscan_id": "",
}
DENSE = "scannet/scans/scene0011_00/scene0011_00_vh_clean.ply"
START = Camera((1.0, 2.0, 1.5), (2.5, 2.0, 1.25))
RL_ROW = SCENE | {
    "index": 0,
    "data_source": "scanqa",
    "qtype": "",
    "question": "What is by the bed?",
    "ground_truth": "lamp",
    "answers": '["lamp", "a light"]',
    "answer_boxes": "[[1, 2, 0.5, 0.3, 0.3, 1]]",
}
FIRST = ("user", "<image>\nIt is 5.0 m x 4.0 m x 2.5 m.\n\nQuestion: What is by the bed?\n\nUse 1-5 words.")
CALL = '<tool_call>\n{"name": "render_view_tool", "arguments": {"action": "forward"}}\n</tool_call>'
LAST = ("assistant", "<think>\nA lamp.\n</think>\n\n<answer> lamp </answer>")
MMSCAN_ID = "QA_Single_EQ__matterport3d/house/region2__5"


def sft_row(turns, actions):
    return SCENE | {
        "qid": "t0",
        "src": "scanqa",
        "messages": [{"role": role, "content": content} for role, content in turns],
        "actions": actions,
        "bounds_min": [0.0, 0.0, 0.0],
        "bounds_max": [5.0, 4.0, 2.5],
    }


def read(reader, root, *rows):
    write_parquet(root / "annotations/train.parquet", list(rows))
    return reader(root / "annotations/train.parquet", root)


def save_mmscan(root):
    turns = [("human", " Is there a bin?\n"), ("gpt", "Yes, one.. "), ("human", "More?"), ("gpt", "No.")]
    conversations = [{"from": speaker, "value": value} for speaker, value in turns]
    entries = [
        {"id": MMSCAN_ID, "video": "matterport3d/house/region2", "conversations": conversations},
        {"id": "other", "video": "scannet/scene0000_00", "conversations": []},
    ]
    (root / "benchmarks/mmscan").mkdir(parents=True)
    (root / "benchmarks/mmscan/LLaVA-3D_MMScan_QA.json").write_text(json.dumps(entries))


def test_rl_rows(tmp_path):
    first, second = read(
        read_questions, tmp_path, RL_ROW, RL_ROW | {"index": 1, "answers": "[]", "answer_boxes": ""}
    )
    answers, boxes = ("lamp", "a light"), ((1, 2, 0.5, 0.3, 0.3, 1),)
    mesh = str(tmp_path / DENSE)
    assert first == Question("0", "What is by the bed?", answers, mesh, START, None, boxes, "scanqa")
    assert second == replace(first, qid="1", answers=("lamp",), answer_boxes=())


def test_sources_may_number_their_rows_separately(tmp_path):
    questions = read(read_questions, tmp_path, RL_ROW, RL_ROW | {"data_source": "arkit"})
    assert [question.qid for question in questions] == ["scanqa/0", "arkit/0"]
    with pytest.raises(Act3dError, match=r"row 2: .* already used by row 1"):
        read(read_questions, tmp_path, RL_ROW, RL_ROW)


def test_sft_rows_as_parquet_and_as_jsonl(tmp_path):
    turns = [
        ("system", "Question: this is not it."),
        FIRST,
        ("assistant", f"<think>Turn.</think>\n{CALL}"),
        ("tool", "<image>\nMoved."),
        ("assistant", "<think>No call.</think>"),
        ("user", "Move or answer."),
        ("assistant", f"Hop.\n</think>\n{CALL}"),
        ("user", "<tool_response>Unknown action.</tool_response>"),
        ("assistant", f"Untagged. {CALL}"),
        ("user", "<image>\nMoved."),
        LAST,
    ]
    row = sft_row(turns, ["turn_left+3", "Hop", "look_down"])
    bounds = Bounds((0, 0, 0), (5, 4, 2.5))
    question = Question("t0", "What is by the bed?", ("lamp",), str(tmp_path / DENSE), START, bounds)
    steps = (Step("Turn.", "turn_left+3"), Step("Hop.", "Hop"), Step("Untagged.", "turn_down"))
    expected = [Trajectory(replace(question, source="scanqa"), steps, "A lamp.", "lamp")]
    assert read(read_trajectories, tmp_path, row) == expected
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert read_trajectories(tmp_path / "rows.jsonl") == expected


@pytest.mark.parametrize(
    ("turns", "actions", "message"),
    [
        ([FIRST, LAST], ["up"], "1 moves, but messages holds 0"),
        ([FIRST, ("assistant", "<think><answer>a</answer></think>b")], [], "no <answer>"),
        ([FIRST], [], "to an assistant turn"),
        ([FIRST, ("assistant", "<answer>{MMSCAN_ANSWER}</answer>")], [], "mmscan_id is empty"),
        ([FIRST, LAST], None, "actions is missing"),
    ],
)
def test_a_bad_sft_row_is_named(tmp_path, turns, actions, message):
    with pytest.raises(Act3dError, match=rf"train\.parquet, row 2: .*{message}"):
        read(read_trajectories, tmp_path, sft_row([FIRST, LAST], []), sft_row(turns, actions))


def test_mmscan_questions_are_filled_in(tmp_path):
    row = RL_ROW | {"mmscan_id": MMSCAN_ID, "question": "", "answers": "", "ground_truth": ""}
    with pytest.raises(Act3dError, match=r"row 1: .*LLaVA-3D_MMScan_QA\.json is missing"):
        read(read_questions, tmp_path, row)
    save_mmscan(tmp_path)
    [question] = read(read_questions, tmp_path, row)
    assert (question.text, question.answers) == ("Is there a bin?", ("Yes, one..",))
    with pytest.raises(Act3dError, match="'other' is not among"):
        read(read_questions, tmp_path, row | {"mmscan_id": "other"})


def test_mmscan_placeholders_are_filled_in_every_message(tmp_path):
    save_mmscan(tmp_path)
    turns = [
        ("user", "<image>\nQuestion: {MMSCAN_QUESTION} Use 1-5 words."),
        ("assistant", "<think>Asked: {MMSCAN_QUESTION}</think><answer>{MMSCAN_ANSWER}</answer>"),
    ]
    [trajectory] = read(read_trajectories, tmp_path, sft_row(turns, []) | {"mmscan_id": MMSCAN_ID})
    assert trajectory.question.text == "Is there a bin?"
    assert (trajectory.thought, trajectory.answer) == ("Asked: Is there a bin?", "Yes, one")


def test_records_survive_the_released_layout(tmp_path):
    bare = Question("b", "I face the door. What is behind me?", ("bed",), str(tmp_path / "m/a.ply"))
    placed = replace(bare, qid="a", start=START, source="mine")
    questions = [replace(placed, answer_boxes=((1, 2, 3, 4, 5, 6),)), bare]
    bounded = replace(placed, bounds=Bounds((0, 0, 0), (5, 4, 3)))
    steps = (Step("Turn.", "turn_left+6"),)
    trajectories = [
        Trajectory(bounded, steps, "Out of moves.", "bed", 1),
        Trajectory(bare, steps, "A", "bed"),
    ]
    write_released_rl(tmp_path / "annotations/rl.parquet", questions, tmp_path)
    write_released_sft(tmp_path / "annotations/sft.parquet", trajectories, tmp_path)
    assert read_questions(tmp_path / "annotations/rl.parquet", tmp_path) == questions
    assert read_trajectories(tmp_path / "annotations/sft.parquet", tmp_path) == trajectories
