import json
import re

import pytest

from act3d_jax.data.readers import read_questions, read_trajectories, require_meshes, write_jsonl
from act3d_jax.episode.records import Question, Step, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Bounds, Camera

ROW = {"qid": "a", "question": "How many chairs?", "answers": ["3"], "mesh_path": "room.ply"}


def save(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return str(path)


def test_a_full_trajectory_row(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(
        '{"qid": "a", "question": "What is it?", "answers": ["sofa", "couch"], "mesh_path": "m/room.ply",'
        ' "start_eye": [0, 1, 2], "start_at": [3, 4, 5], "bounds_min": [-1, -2, 0], "bounds_max": [4, 5, 3],'
        ' "answer_boxes": [[1, 2, 3, 0.5, 0.6, 0.7]], "source": "mine", "note": "ignored", "steps": ['
        '{"thought": "Look.", "action": "Rotate Left+3"}, {"thought": "Go.", "action": "forward",'
        ' "distance": 2}, {"thought": "Oops.", "action": "Jump"}],'
        ' "thought": "Seen.", "answer": "sofa", "max_moves": 3}'
    )
    question = Question(
        "a",
        "What is it?",
        ("sofa", "couch"),
        str(tmp_path / "m/room.ply"),
        Camera((0, 1, 2), (3, 4, 5)),
        Bounds((-1, -2, 0), (4, 5, 3)),
        ((1, 2, 3, 0.5, 0.6, 0.7),),
        "mine",
    )
    steps = (Step("Look.", "turn_left+3"), Step("Go.", "forward+2"), Step("Oops.", "Jump"))
    assert read_trajectories(path) == [Trajectory(question, steps, "Seen.", "sofa", 3)]
    assert read_questions(path) == [question]


def test_a_file_as_people_save_it(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(
        b'\xef\xbb\xbf{"qid": 7, "question": " Caf\xc3\xa9?\xe2\x80\xa8Ok? ", "answers": 0, "mesh_path": "a"}'
        b'\r\n \r\n{"qid": "8", "question": "B?", "answers": "red, blue", "mesh_path": "a", "source": null}'
        b'\r\n{"qid": "9", "question": "C?", "answers": [2, 2.5], "mesh_path": "a"}\r\n\r\n'
    )
    assert [(question.qid, question.text, question.answers) for question in read_questions(path)] == [
        ("7", "Café?\u2028Ok?", ("0",)),
        ("8", "B?", ("red, blue",)),
        ("9", "C?", ("2", "2.5")),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qid": "first"}, "qid 'first' is already used by line 1"),
        ({"mesh_path": None}, "mesh_path is missing"),
        ({"question": "  "}, "question is empty"),
        ({"answers": []}, "answers is empty"),
        ({"answers": "['red', 'blue']"}, "not valid JSON"),
        ({"start_eye": [0, 0, float("nan")], "start_at": [1, 0, 0]}, "start_eye.2 is nan"),
        ({"start_eye": [0, 0, 0]}, "both start_eye and start_at"),
        ({"start_eye": [0, 0, 0], "start_at": [0, 0, 0]}, "must differ"),
        ({"bounds_max": [1, 1, 1]}, "both bounds_min and bounds_max"),
        ({"bounds_min": [0, 2, 0], "bounds_max": [1, 1, 1]}, "bounds_min lies above"),
        ({"answer_boxes": [[0, 0, 0, 1, -1, 1]]}, "answer_boxes.0.4 is -1"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    path = save(tmp_path / "rows.jsonl", ROW | {"qid": "first"}, ROW | change)
    with pytest.raises(Act3dError, match=rf"rows\.jsonl, line 2: .*{re.escape(message)}"):
        read_questions(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b'\n{"qid": ', "line 2: expected one JSON object"),
        ("a.jsonl", b"[{}]", "line 1: .* not a list"),
        ("a.jsonl", "{}".encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"a pointer to a large file", "cannot be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Act3dError, match=f"{name}.*{message}"):
        read_trajectories(tmp_path / name)


def test_meshes_are_looked_up_under_the_root_then_beside_the_file(tmp_path):
    root, folder = tmp_path / "root", tmp_path / "questions"
    touch(folder / "both.ply")
    expected = [touch(root / "both.ply"), touch(folder / "near.ply"), str(tmp_path / "absent.ply")]
    names = ["both.ply", "near.ply", "../absent.ply"]
    path = save(folder / "rows.jsonl", *(ROW | {"qid": name, "mesh_path": name} for name in names))
    assert [question.mesh_path for question in read_questions(path, root)] == expected


def test_scannet_never_falls_back_to_the_decimated_mesh(tmp_path):
    root = tmp_path / "root"
    touch(root / "scene0011_00_vh_clean_2.ply")
    path = save(tmp_path / "rows.jsonl", ROW | {"mesh_path": "scene0011_00_vh_clean_2.ply"})
    questions = read_questions(path, root)
    with pytest.raises(Act3dError, match=r"root/scene0011_00_vh_clean\.ply\n.*dense"):
        require_meshes(questions)
    assert questions[0].mesh_path == touch(root / "scene0011_00_vh_clean.ply")
    require_meshes(questions)


def test_missing_meshes_are_counted_once_each(tmp_path):
    touch(tmp_path / "0.ply")
    questions = (Question(str(n), "Q?", ("a",), str(tmp_path / f"{n % 8}.ply")) for n in range(20))
    with pytest.raises(Act3dError, match=r"(?s)7 of 8 meshes.*/1\.ply.*/5\.ply\n  and 2 more$"):
        require_meshes(questions)


def test_written_rows_read_back_after_their_folder_moves(tmp_path):
    def trajectories(folder):
        start, bounds = Camera((0.1 + 0.2, 1 / 3, 1e-9), (1, 1, 1)), Bounds((0, 0, 0), (2, 2, 2))
        full = Question(
            "a", "Où?\nIci?", ("x", "y"), str(folder / "m/a.ply"), start, bounds, ((1,) * 6,), "s"
        )
        bare = Question("a", "What?", ("[sic]",), str(tmp_path / "outside.ply"))
        return [Trajectory(full, (Step("Hm.", "up+2"),), "So.", "x"), Trajectory(bare, (), "", "z", 0)]

    old, new = tmp_path / "old", tmp_path / "new"
    write_jsonl(old / "rows.jsonl", iter(trajectories(old)))
    old.rename(new)
    assert read_trajectories(new / "rows.jsonl") == trajectories(new)
