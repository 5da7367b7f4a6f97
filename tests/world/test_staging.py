import subprocess
import sys

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals

from act3d_jax import Camera, Renderer, load_scene
from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging
from act3d_jax.world.camera import Lens
from act3d_jax.world.pool import RenderPool
from tests.world.reference import cluttered_room, saved

pytest_plugins = ["tests.support.fake_gcs"]


def cached(staging):
    return sorted(file.name for file in staging.folder.glob("*/files/*"))


def use(staging, url):
    with staging.file(url) as file:
        return file.read_bytes()


def test_the_least_recently_used_copy_goes_unless_it_is_held(gcs, tmp_path):
    staging = Staging(tmp_path, 250)
    a, b, c = (gcs.put(name, bytes(100)) for name in "abc")
    for url in (a, b, a, c):
        use(staging, url)
    assert cached(staging) == ["a", "c"]
    assert gcs.requests.count(("DOWNLOAD", "a")) == 1
    with staging.file(a):
        use(staging, b)
        use(staging, c)
        assert cached(staging) == ["a", "c"]
    assert len(use(staging, gcs.put("large", bytes(300)))) == 300
    assert cached(staging) == []


def test_a_copy_is_never_stale_or_cut_short(gcs, tmp_path):
    staging = Staging(tmp_path)
    assert use(staging, gcs.put("a", b"old")) == b"old"
    gcs.refuse = lambda method, name: 403 if method == "DOWNLOAD" else None
    with pytest.raises(Act3dError, match="refused"):
        use(staging, url := gcs.put("a", b"new"))
    gcs.refuse = lambda method, name: None
    assert (use(staging, url), cached(staging)) == (b"new", ["a"])


READER = """
import random, sys
from act3d_jax.staging import Staging, folder_lock

staging = Staging.for_scenes(sys.argv[1], 4000 / 1e9)
print(flush=True)
input()
for number in random.Random(sys.argv[3]).choices(range(10), k=30):
    with staging.file(f"{sys.argv[2]}/{number}") as file:
        with folder_lock(staging.folder):
            assert len(list(staging.folder.iterdir())) <= 4
        assert file.read_bytes() == bytes([number]) * 1000
"""


def test_processes_share_one_bound(gcs, tmp_path):
    for number in range(10):
        gcs.put(str(number), bytes([number]) * 1000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    readers = [subprocess.Popen([sys.executable, "-c", READER, tmp_path, gcs.url, n], **pipes) for n in "123"]
    for reader in readers:
        reader.stdout.readline()
    for reader in readers:
        reader.stdin.write(b"\n")
        reader.stdin.flush()
    for reader in readers:
        reader.communicate()
    assert [reader.returncode for reader in readers] == [0, 0, 0]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) == 4000


@pytest.fixture
def meshes(gcs, tmp_path):
    (folder := tmp_path / "meshes").mkdir()
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8))
    poster = trimesh.Trimesh(
        [(-1, -1, -1), (1, -1, -1), (0, 1, 1)],
        [(0, 1, 2)],
        visual=TextureVisuals(uv=[(0, 0), (1, 0), (0.5, 1)], image=image),
    )
    for mesh, name in ((cluttered_room(), "room.ply"), (poster, "poster.obj"), (poster, "poster.gltf")):
        saved(mesh, folder / name)
    gcs.put_folder(folder, "meshes")
    return folder


def test_a_pool_renders_a_bucket_like_a_disk(gcs, meshes, tmp_path):
    lens, camera = Lens(64, 48), Camera((0, -3, 0.2), (0, 0, 0))
    # Too small for a mesh together with its side files.
    with RenderPool(lens, workers=1, staging=Staging(tmp_path / "cache", 1)) as pool:
        for name in ("room.ply", "poster.obj", "poster.gltf"):
            expected = Renderer(lens).render(load_scene(meshes / name), camera)
            assert len(np.unique(expected)) > 10
            np.testing.assert_array_equal(
                pool.view(f"{gcs.url}/meshes/{name}", camera).result().frame, expected
            )
        with pytest.raises(Act3dError, match=r"gs://.*/absent\.ply does not exist"):
            pool.bounds(f"{gcs.url}/absent.ply").result()


def test_a_refused_texture_is_an_error_but_a_missing_one_is_not(gcs, meshes, tmp_path):
    url, staging = f"{gcs.url}/meshes/poster.obj", Staging(tmp_path / "cache")
    gcs.refuse = lambda method, name: 403 if name.endswith(".png") else None
    with pytest.raises(Act3dError, match=r"\.png: access was refused"):
        load_scene(url, staging)
    gcs.refuse = lambda method, name: 404 if name.endswith(".png") else None
    assert load_scene(url, staging).parts[0].texture is None


def test_an_unusable_cache_is_named(gcs, tmp_path):
    with pytest.raises(Act3dError, match=r"data\.cache must be a folder on this machine"):
        Staging.for_scenes(gcs.url, 1)
    (tmp_path / "file").touch()
    with pytest.raises(Act3dError, match=r"Cannot copy .*data\.cache"):
        use(Staging(tmp_path / "file"), gcs.put("a", b""))
