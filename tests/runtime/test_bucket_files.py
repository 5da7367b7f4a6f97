import subprocess
import sys

import pytest

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import as_path, atomic_folder, is_whole, local_copy, require_empty

pytest_plugins = ["tests.support.fake_gcs"]


def publish(url, **files):
    with atomic_folder(url) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_a_folder_replaces_the_old_one_and_no_neighbour(gcs):
    gcs.put("export-2/weights", b"neighbour")
    publish(url := f"{gcs.url}/export", stale="old", weights="old")
    assert contents(as_path(url)) == {"stale": "old", "weights": "old"}
    with pytest.raises(KeyboardInterrupt), atomic_folder(url):
        raise KeyboardInterrupt
    assert is_whole(url)
    publish(url, weights="new")
    assert contents(as_path(url)) == {"weights": "new"}
    assert gcs.names() == ["export-2/weights", "export/weights"]
    with pytest.raises(Act3dError, match="already holds files"):
        require_empty(url)


def test_an_interrupted_upload_never_passes_for_a_model(gcs, tmp_path):
    require_empty(gcs.url)
    publish(url := f"{gcs.url}/export", **{"config.json": "old", "weights": "old"})
    gcs.refuse = lambda method, name: 403 if (method, name) == ("POST", "export/weights") else None
    with pytest.raises(Act3dError, match=r"Cannot write gs://.*/export/weights"):
        publish(url, **{"config.json": "new", "weights": "new", "tokenizer": "new"})
    assert not is_whole(url)
    assert "export/config.json" not in gcs.objects
    require_empty(url)
    with pytest.raises(Act3dError, match="partly uploaded"):
        local_copy(url, str(tmp_path))


def test_a_local_copy_downloads_what_is_wanted_once_for_each_version(gcs, tmp_path):
    def downloads():
        return sorted(name.removeprefix("model/") for method, name in gcs.requests if method == "DOWNLOAD")

    publish(url := f"{gcs.url}/model", **{"config.json": "1", "a.safetensors": "1"})
    gcs.put("model/logs/events", b"")
    assert contents(local_copy(url, str(tmp_path), weights=False)) == {"config.json": "1"}
    assert contents(local_copy(url, str(tmp_path))) == {"config.json": "1", "a.safetensors": "1"}
    assert downloads() == ["a.safetensors", "config.json"]

    gcs.put("model/a.safetensors", b"2")
    assert contents(local_copy(url, str(tmp_path)))["a.safetensors"] == "2"
    assert len(list(tmp_path.rglob("a.safetensors"))) == 1
    with pytest.raises(Act3dError, match="holds no files"):
        local_copy(f"{gcs.url}/mod", str(tmp_path))


def test_a_passing_server_error_is_retried(gcs):
    statuses = iter([503])
    gcs.refuse = lambda method, name: next(statuses, None) if name == "export/weights" else None
    publish(f"{gcs.url}/export", weights="new")
    assert gcs.requests.count(("POST", "export/weights")) == 2


WITHOUT_GOOGLE = """
import sys

sys.modules |= dict.fromkeys(["gcsfs", "google.cloud", "google.auth", "google.api_core"])
sys.modules["torch"] = None  # tensorboardX would spend seconds on importing it.
from act3d_jax import load_scene
from act3d_jax.data.corpus import load_corpus
from act3d_jax.learning.metrics import metrics_log
from act3d_jax.runtime.config import load_config
from act3d_jax.runtime.workdir import Workdir

overrides = {"workdir": sys.argv[1], "procedural.rooms": 1, "procedural.eval_rooms": 1}
config = load_config("quickstart", overrides)
with Workdir(config.workdir).locked(), metrics_log(config.workdir, "sft", 0, 1):
    load_scene(load_corpus(config).eval[0].mesh_path)
"""


def test_local_paths_need_none_of_the_cloud_libraries(tmp_path):
    result = subprocess.run([sys.executable, "-c", WITHOUT_GOOGLE, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
