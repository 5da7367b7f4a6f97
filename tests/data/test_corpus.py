import pyarrow.parquet as pq
import pytest

from act3d_jax.data.corpus import load_corpus, load_eval_questions
from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.config import load_config
from tests.support.released import write_parquet, write_released_rl, write_released_sft


def write_root(root, scenes):
    questions = []
    for scene in range(scenes):
        (mesh := root / f"{scene}.ply").touch()
        for source in ("ScanQA_train", "mp3d"):
            questions.append(Question(f"{scene}{source}", "What is it?", ("a",), str(mesh), source=source))
    write_released_rl(root / "annotations/rl_train.parquet", questions, root)
    write_released_sft(
        root / "annotations/sft_train.parquet", [Trajectory(q, (), "So.", "a") for q in questions], root
    )
    return {"data.root": str(root)}


def test_evaluation_scenes_are_held_out_of_both_stages(tmp_path):
    overrides = write_root(tmp_path, 30)
    corpus = load_corpus(load_config("grpo_mixed", overrides))
    trained = {question.mesh_path for question in (*corpus.grpo, *(one.question for one in corpus.sft))}
    assert (len(corpus.sft), len(corpus.grpo), len(corpus.eval)) == (54, 54, 6)
    assert not trained & {question.mesh_path for question in corpus.eval}
    assert load_eval_questions(load_config("sft", overrides | {"seed": 5}), None, tmp_path) == corpus.eval

    limited = load_corpus(load_config("grpo_mixed", overrides | {"eval.limit": 2}))
    assert (limited.grpo, len(limited.eval)) == (corpus.grpo, 2)


def test_a_source_selects_rows_or_names_those_there_are(tmp_path):
    overrides = write_root(tmp_path, 10)
    assert {
        question.source for question in load_corpus(load_config("grpo_scanqa", overrides)).all_questions()
    } == {"ScanQA_train"}
    with pytest.raises(Act3dError, match=r"'arkit'.*ScanQA_train.*mp3d"):
        load_corpus(load_config("grpo_mixed", overrides | {"data.source": "arkit"}))


def test_rows_of_other_sources_need_none_of_their_files(tmp_path):
    overrides = write_root(tmp_path, 10)
    table = pq.read_table(path := tmp_path / "annotations/rl_train.parquet").to_pylist()
    write_parquet(path, [row | {"mmscan_id": "QA_1" * (row["data_source"] == "mp3d")} for row in table])
    assert len(load_corpus(load_config("grpo_scanqa", overrides)).grpo) == 9
    with pytest.raises(Act3dError, match="MMScan"):
        load_corpus(load_config("grpo_mixed", overrides))


def test_a_single_scene_needs_evaluation_questions_of_its_own(tmp_path):
    overrides = write_root(tmp_path, 1)
    with pytest.raises(Act3dError, match=r"eval\.questions"):
        load_corpus(load_config("grpo_mixed", overrides))
    corpus = load_corpus(
        load_config("grpo_mixed", overrides | {"eval.questions": "annotations/rl_train.parquet"})
    )
    assert corpus.eval == corpus.grpo
