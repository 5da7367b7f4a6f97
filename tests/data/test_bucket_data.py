import json

import pytest

from act3d_jax.data.builder import build_dataset, fingerprint
from act3d_jax.data.corpus import load_corpus, load_eval_questions
from act3d_jax.data.meshes import require_meshes
from act3d_jax.data.predictions import read_predictions
from act3d_jax.data.readers import read_questions
from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.config import load_config
from tests.support.released import write_released_rl, write_released_sft

pytest_plugins = ["tests.support.fake_gcs"]


def fingerprints(corpus):
    return [fingerprint(records) for records in (corpus.sft, corpus.grpo, corpus.eval, corpus.validation)]


def rows(*meshes):
    lines = ({"qid": n, "question": "Q?", "answers": "a", "mesh_path": mesh} for n, mesh in enumerate(meshes))
    return "\n".join(map(json.dumps, lines)).encode()


def test_the_release_reads_the_same_from_a_bucket(gcs, tmp_path):
    root = tmp_path / "data"
    questions = [Question(str(n), "What is it?", ("a",), str(root / f"scan {n}.ply")) for n in range(20)]
    write_released_rl(root / "annotations/rl_train.parquet", questions, root)
    trajectories = [Trajectory(question, (), "So.", "a") for question in questions]
    write_released_sft(root / "annotations/sft_train.parquet", trajectories, root)
    for n in range(20):
        (root / f"scan {n}.ply").touch()

    local = load_corpus(load_config("grpo_mixed", {"data.root": str(root)}))
    remote = load_corpus(load_config("grpo_mixed", {"data.root": gcs.put_folder(root, "data") + "/"}))
    assert fingerprints(remote) == fingerprints(local)
    assert remote.grpo[0].mesh_path == local.grpo[0].mesh_path.replace(str(tmp_path), gcs.url)
    assert list(build_dataset(remote.sft, tmp_path / "datasets")) == remote.sft


def test_procedural_rooms_are_written_to_a_bucket_once_unless_interrupted(gcs, tmp_path):
    def load(workdir):
        overrides = {"workdir": workdir, "procedural.rooms": 4, "procedural.eval_rooms": 2}
        return load_corpus(load_config("quickstart", overrides))

    gcs.refuse = lambda method, name: 403 if name.endswith("room00003.ply") else None
    with pytest.raises(Act3dError, match="refused"):
        load(f"{gcs.url}/run")
    gcs.refuse = lambda method, name: None
    assert fingerprints(load(f"{gcs.url}/run")) == fingerprints(load(str(tmp_path)))
    written = dict(gcs.objects)
    assert load(f"{gcs.url}/run").eval[0].mesh_path.startswith(f"{gcs.url}/run/data/")
    assert gcs.objects == written


def test_meshes_are_sought_under_the_root_and_then_beside_the_file(gcs, tmp_path):
    for name in ("root/a.ply", "mine/a.ply", "mine/b.ply", "root/s_vh_clean_2.ply"):
        gcs.put(name, b"")
    file = gcs.put("mine/q.jsonl", rows("a.ply", "./b.ply", "s_vh_clean_2.ply", "gs://other/c.ply", "/d.ply"))
    config = load_config("grpo_mixed", {"data.root": f"{gcs.url}/root"})
    assert [question.mesh_path for question in load_eval_questions(config, file, tmp_path)] == [
        *(f"{gcs.url}/{name}" for name in ("root/a.ply", "mine/b.ply", "root/s_vh_clean.ply")),
        *("gs://other/c.ply", "/d.ply"),
    ]


def test_thousands_of_meshes_are_checked_in_few_requests(gcs):
    meshes = [f"scans/{n:04}/mesh.ply" for n in range(2000)]
    # Enough other files that a listing must go on from where its page ended.
    for name in (*meshes[:77], *meshes[78:], *(f"scans/0050/frame{n}.jpg" for n in range(2500))):
        gcs.put(f"data/{name}", b"")
    gcs.refuse = lambda method, name: None if name.startswith("data/") else 403
    questions = read_questions(gcs.put("data/lists/q.jsonl", rows(*meshes)), f"{gcs.url}/data")
    with pytest.raises(Act3dError, match=r"Missing 1 of 2000 .*\n.*scans/0077/mesh\.ply$"):
        require_meshes(questions)
    assert len(gcs.requests) < 30


def test_predictions_and_mmscan_text_come_from_a_bucket(gcs):
    turns = [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "Here"}]
    mmscan = [{"id": "QA_1", "video": "matterport3d/a", "conversations": turns}]
    gcs.put("benchmarks/mmscan/LLaVA-3D_MMScan_QA.json", json.dumps(mmscan).encode())
    questions = read_questions(gcs.put("q.jsonl", b'{"index": 7, "mmscan_id": "QA_1", "mesh_path": "a.ply"}'))
    assert (questions[0].text, questions[0].mesh_path) == ("Where?", f"{gcs.url}/a.ply")
    assert read_predictions(gcs.put("p.jsonl", b'{"qid": 7, "answer": "There"}'), questions) == ["There"]


@pytest.mark.parametrize(
    ("root", "refusal", "cause"),
    [
        ("gs://absent/data", None, r"gs://absent/.*bucket does not exist"),
        ("{}/data", 403, r"access was refused.*gcloud auth"),
        ("{}/data", None, r"Missing data: gs://.*sft_train\.parquet \(data\.sft\)"),
        ("gs:/bucket/data", None, "gs://BUCKET/NAME"),
        ("s3://bucket/data", None, "gs://BUCKET/NAME"),
    ],
)
def test_a_bad_root_gets_one_line(gcs, root, refusal, cause):
    gcs.refuse = lambda method, name: refusal
    with pytest.raises(Act3dError, match=rf"\A[^\n]*{cause}[^\n]*\Z"):
        load_corpus(load_config("grpo_mixed", {"data.root": root.format(gcs.url)}))
