"""Writes records as Parquet in the layout of the ACT3D release, with wording that is not our prompts'."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def write_released_rl(path, questions, root):
    """The layout has no bounds."""
    rows = [
        {
            "index": question.qid,
            "data_source": question.source,
            "qtype": "",
            "question": question.text,
            "ground_truth": question.answers[0],
            "answers": json.dumps(question.answers),
            "answer_boxes": json.dumps(question.answer_boxes),
            **_scene_columns(question, root),
        }
        for question in questions
    ]
    write_parquet(path, rows)


def write_released_sft(path, trajectories, root):
    """The layout has no answer boxes, and no answer but the teacher's."""
    rows = [
        {
            "qid": trajectory.question.qid,
            "src": trajectory.question.source,
            "messages": _messages(trajectory),
            "actions": [step.action for step in trajectory.steps],
            "bounds_min": trajectory.question.bounds and list(trajectory.question.bounds.low),
            "bounds_max": trajectory.question.bounds and list(trajectory.question.bounds.high),
            **_scene_columns(trajectory.question, root),
        }
        for trajectory in trajectories
    ]
    write_parquet(path, rows)


def write_parquet(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def _scene_columns(question, root):
    mesh = Path(question.mesh_path)
    return {
        "scene_id": mesh.stem,
        "mesh_path": str(mesh.relative_to(root) if mesh.is_relative_to(root) else mesh),
        "start_eye": question.start and list(question.start.eye),
        "start_at": question.start and list(question.start.at),
        "mmscan_id": "",
    }


def _messages(trajectory):
    question = trajectory.question
    extents = ""
    if question.bounds:
        x, y, z = (high - low for low, high in zip(question.bounds.low, question.bounds.high, strict=True))
        extents = f" The space spans {x:.1f} m by {y:.1f} m and rises {z:.1f} m."
    turns = [
        ("system", "Walk a camera through the scan until you can reply."),
        ("user", f"<image>\nYou begin here.{extents}\n\nQuestion: {question.text}\n\nSpend 1-5 words on it."),
    ]
    for step in trajectory.steps:
        call = json.dumps({"name": "render_view_tool", "arguments": {"action": step.action}})
        turns.append(("assistant", f"<think>{step.thought}</think>\n<tool_call>\n{call}\n</tool_call>"))
        turns.append(("tool", f"<image>\nDone: {step.action}."))
    if trajectory.max_moves is not None:
        turns.append(("user", "Stop walking and reply."))
    turns.append(("assistant", f"<think>{trajectory.thought}</think>\n<answer>{trajectory.answer}</answer>"))
    return [{"role": role, "content": content} for role, content in turns]
