import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file

from act3d_jax.errors import Act3dError
from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.learning.programs import Programs
from act3d_jax.learning.store import OPTIMIZER, WEIGHTS, Saver, restore
from act3d_jax.model.blueprint import for_inference
from act3d_jax.model.names import tensor_shapes
from act3d_jax.model.published import PREPROCESSOR, published_config
from act3d_jax.model.sharding import placed
from act3d_jax.model.tensor_files import SINGLE_FILE, Entry, TensorWriter
from act3d_jax.model.tuning import by_name, frozen, in_compute_type, merged, trained
from act3d_jax.runtime.files import write_json
from act3d_jax.runtime.schema import SftSettings
from tests.support.models import GRID
from tests.support.ours import flat, load, mesh_of, shapes_of, with_random_adapters


def optimizer_shapes(like, mesh):
    return Programs(like, SftSettings(), GRID, mesh).optimizer_state


@pytest.fixture(scope="module")
def saved_on_eight(random_model, tmp_path_factory):
    mesh, rng = mesh_of(fsdp=4, tensor=2), np.random.default_rng(0)
    model, folder = load(random_model, mesh), epath.Path(tmp_path_factory.mktemp("eight") / "sft")
    state = jax.tree.map(
        lambda leaf: jax.device_put(rng.uniform(0, 99, leaf.shape).astype(leaf.dtype), leaf.sharding),
        optimizer_shapes(model, mesh),
    )
    with Saver(folder, keep=1) as saver:
        saver.save(1, {WEIGHTS: model, OPTIMIZER: state})
    return folder / "1", by_name((model, list(by_name(state).values())))


@pytest.mark.parametrize("axes", [{}, {"tensor": 2}, {"data": 2, "tensor": 4}, {"fsdp": 8}], ids=str)
def test_pitfall_21_a_checkpoint_of_eight_devices_restores_on_any_mesh(random_model, saved_on_eight, axes):
    (step, saved), mesh, like = saved_on_eight, mesh_of(**axes), shapes_of(random_model)
    wanted = by_name(optimizer_shapes(like, mesh))
    state = restore(step / OPTIMIZER, wanted)
    restored = by_name((Checkpoint(random_model, step).load(like, mesh), [state[name] for name in wanted]))
    for name, target in by_name((placed(like, mesh), list(wanted.values()))).items():
        np.testing.assert_array_equal(restored[name], saved[name], strict=True)
        assert restored[name].sharding == target.sharding


def test_pruning_keeps_the_newest_and_the_best_also_after_a_restart(tmp_path):
    for accuracies in ({1: 0.2, 2: None, 3: 0.6, 4: None}, {5: 0.5, 6: None, 7: None}):
        with Saver(epath.Path(tmp_path), keep=2) as saver:
            for step, accuracy in accuracies.items():
                saver.save(step, {WEIGHTS: {"a": np.ones(2)}}, accuracy)
    assert sorted(step.name for step in tmp_path.iterdir()) == ["3", "6", "7"]


def test_adapters_are_merged_on_loading_and_export_and_need_their_base(random_model, tmp_path):
    mesh, folder = mesh_of(2, 2), epath.Path(tmp_path)
    model = with_random_adapters(load(random_model, mesh, rank=2, dtype="bfloat16"))
    for name, step, arrays in (("base", 0, frozen(model)), ("sft", 5, trained(model))):
        with Saver(folder / name, keep=1) as saver:
            saver.save(step, {WEIGHTS: arrays})
    checkpoint, like = Checkpoint(random_model, folder / "sft/5"), shapes_of(random_model, "bfloat16", rank=2)
    np.testing.assert_array_equal(flat(checkpoint.load(like, mesh)), flat(model))

    expected = flat(in_compute_type(merged(model)))
    np.testing.assert_array_equal(flat(checkpoint.load(for_inference(like), mesh)), expected)
    checkpoint.export(tmp_path / "export", stop_ids=(7,))
    exported = flat(in_compute_type(load(tmp_path / "export", dtype="bfloat16")))
    assert np.mean(exported != expected) < 1e-3, "NumPy may round a product the other way"
    assert load_file(tmp_path / "export" / SINGLE_FILE).keys() == load_file(random_model / SINGLE_FILE).keys()

    shutil.rmtree(tmp_path / "base")
    with pytest.raises(Act3dError, match=r"needs the folder \S+/base"):
        checkpoint.load(like, mesh)


ROUND_TRIP = """
import sys
from pathlib import Path
from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.model.architecture import Architecture
from act3d_jax.model.blueprint import abstract_model, for_inference
from act3d_jax.runtime.mesh import make_mesh
from act3d_jax.runtime.schema import ModelSettings

checkpoint = Checkpoint(Path(sys.argv[1]))
checkpoint.export(sys.argv[2], (1,))
like = abstract_model(Architecture.read(checkpoint.files), ModelSettings(dtype="bfloat16"))
Checkpoint(Path(sys.argv[2])).load(for_inference(like), make_mesh())
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.slow
def test_a_2b_is_exported_and_imported_in_one_and_a_half_times_its_size(tmp_path):
    """On a CPU the loaded weights are host memory too."""
    write_json(tmp_path / "2b/config.json", published_config("2B"))
    write_json(tmp_path / "2b/preprocessor_config.json", PREPROCESSOR)
    shapes = tensor_shapes(shapes_of(tmp_path / "2b"))
    entries = {name: Entry("BF16", SINGLE_FILE, shape) for name, shape in shapes.items()}
    TensorWriter(tmp_path / "2b", entries)
    size = sum(entry.size for entry in entries.values())
    with (tmp_path / "2b" / SINGLE_FILE).open("ab") as file:
        file.truncate(file.tell() + size)  # Zeros, which take no disk.
    try:
        line = [sys.executable, "-c", ROUND_TRIP, tmp_path / "2b", tmp_path / "export"]
        peak = 1024 * int(subprocess.check_output(line))
    finally:
        shutil.rmtree(tmp_path / "export", ignore_errors=True)
    assert 4e9 < size < peak < 1.5 * size
