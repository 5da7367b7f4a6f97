import logging
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from act3d_jax.data.builder import fingerprint
from act3d_jax.data.corpus import load_corpus, load_eval_questions
from act3d_jax.data.readers import write_jsonl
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
    assert (corpus.eval, corpus.validation) == (corpus.grpo, [])


def with_benchmark(root, scenes, *meshes):
    overrides = write_root(root, scenes)
    (root / "other.ply").touch()
    write_jsonl(root / "benchmark.jsonl", [Question(mesh, "Q?", ("a",), str(root / mesh)) for mesh in meshes])
    return overrides | {"eval.questions": "benchmark.jsonl"}


def scenes_of(records):
    return {getattr(record, "question", record).mesh_path for record in records}


def test_without_a_benchmark_validation_shares_the_held_out_scenes(tmp_path):
    overrides = write_root(tmp_path, 30)
    corpus = load_corpus(load_config("grpo_mixed", overrides))
    plain = load_corpus(load_config("grpo_mixed", overrides | {"grpo.validate_every": 0}))
    assert (corpus.validation, plain.validation) == (corpus.eval, [])
    assert (plain.sft, plain.grpo, plain.eval) == (corpus.sft, corpus.grpo, corpus.eval)


@pytest.mark.parametrize("stages", [{}, {"grpo.steps": 0, "sft.validate_every": 5}])
def test_validation_is_neither_trained_on_nor_reported(tmp_path, stages):
    overrides = with_benchmark(tmp_path, 30, "other.ply") | stages
    first_choice = scenes_of(load_corpus(load_config("grpo_mixed", overrides)).validation)
    overrides = with_benchmark(tmp_path, 30, *first_choice) | stages
    corpus = load_corpus(load_config("grpo_mixed", overrides))
    assert (len(corpus.sft), len(corpus.validation)) == (54, 6)
    assert not scenes_of(corpus.validation) & scenes_of(corpus.sft + corpus.grpo + corpus.eval)
    assert set(corpus.validation) < set(corpus.all_questions())


@pytest.mark.parametrize("change", [{"grpo.validate_every": 0}, {"grpo.steps": 0}])
def test_nothing_is_held_out_unless_a_stage_that_runs_validates(tmp_path, change):
    corpus = load_corpus(load_config("grpo_mixed", with_benchmark(tmp_path, 10, "other.ply") | change))
    assert (len(corpus.sft), corpus.validation) == (20, [])


def test_validation_gives_way_to_training(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        corpus = load_corpus(load_config("grpo_mixed", with_benchmark(tmp_path, 1, "other.ply")))
    assert (len(corpus.sft), len(corpus.grpo), corpus.validation) == (2, 2, [])
    assert caplog.text.count("no validation") == 1


def test_hosts_that_share_a_disk_may_write_the_same_rooms_at_once(tmp_path):
    overrides = {"workdir": str(tmp_path), "procedural.rooms": 5, "procedural.eval_rooms": 2}
    with ThreadPoolExecutor(3) as hosts:
        corpora = list(hosts.map(load_corpus, [load_config("quickstart", overrides)] * 3))
    assert len({fingerprint(corpus.sft) for corpus in corpora}) == 1
