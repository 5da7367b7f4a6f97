"""Import and export of Hugging Face folders."""

import csv
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from act3d_jax.errors import Act3dError
from act3d_jax.model.architecture import Architecture
from act3d_jax.model.exporting import export, write_template
from act3d_jax.model.loading import model_folder
from act3d_jax.model.names import tensor_shapes
from act3d_jax.model.published import PREPROCESSOR, published_architecture
from act3d_jax.model.sharding import DECODING, shardings
from act3d_jax.model.tuning import by_name
from tests.support.models import load_reference
from tests.support.ours import load, mesh_of, shapes_of

INDEX = "model.safetensors.index.json"


def test_the_9b_has_the_released_tensors(qwen_files):
    with (qwen_files / "tensors.tsv").open() as table:
        released = {
            row["name"]: tuple(map(int, row["shape"].split(",")))
            for row in csv.DictReader(table, delimiter="\t")
        }
    model = shapes_of(qwen_files)
    assert tensor_shapes(model) == {
        name: shape for name, shape in released.items() if not name.startswith("mtp.")
    }
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == 9_409_813_744


@pytest.mark.parametrize("size", ["0.8B", "2B", "4B", "27B"])
def test_other_sizes_have_the_tensors_of_transformers(qwen_files, tmp_path, size):
    import torch
    from transformers import AutoConfig, Qwen3_5ForConditionalGeneration

    shutil.copyfile(qwen_files / f"other_sizes/config_{size}.json", tmp_path / "config.json")
    shutil.copyfile(qwen_files / "preprocessor_config.json", tmp_path / "preprocessor_config.json")
    with torch.device("meta"):
        reference = Qwen3_5ForConditionalGeneration(AutoConfig.from_pretrained(tmp_path))
    assert tensor_shapes(shapes_of(tmp_path)) == {
        name: tuple(w.shape) for name, w in reference.named_parameters()
    }


@pytest.mark.parametrize("size", ["0.8B", "2B", "4B", "9B", "27B"])
def test_the_built_in_shapes_are_the_released_ones(qwen_files, size):
    config = qwen_files / ("config.json" if size == "9B" else f"other_sizes/config_{size}.json")
    preprocessor = json.loads((qwen_files / "preprocessor_config.json").read_text())
    assert published_architecture(size) == Architecture.parse(json.loads(config.read_text()), preprocessor)
    assert PREPROCESSOR.items() <= preprocessor.items()


def test_the_9b_is_spread_evenly_over_the_mesh(qwen_files):
    model, mesh = shapes_of(qwen_files), mesh_of(2, 2)

    def share(places):
        pairs = zip(jax.tree.leaves(model), jax.tree.leaves(places), strict=True)
        return sum(np.prod(place.shard_shape(leaf.shape)) for leaf, place in pairs) / 9_409_813_744

    assert share(shardings(model, mesh)) == pytest.approx(1 / 4, abs=1e-3)
    assert share(shardings(model, mesh, DECODING)) == pytest.approx(1 / 2, abs=1e-3)


@pytest.fixture
def released(random_model, tmp_path):
    """Like the release: mixed dtypes, a draft head, oddly named shards and no safetensors metadata."""
    folder = shutil.copytree(
        random_model, tmp_path / "released", ignore=shutil.ignore_patterns("model.*", "generation*")
    )
    tensors = load_file(random_model / "model.safetensors")
    tensors["mtp.fc.weight"] = np.random.default_rng(0).normal(size=(32, 64))
    keep_float32 = ("A_log", "linear_attn.norm.weight")
    tensors = {
        name: array if name.endswith(keep_float32) else array.astype(jnp.bfloat16)
        for name, array in tensors.items()
    }
    files = {
        name: f"model.safetensors-0000{number % 2 + 1}-of-00002.safetensors"
        for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    total = sum(array.nbytes for array in tensors.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}))
    (folder / "tokenizer.json").write_text('{ "spaced" :  "oddly" }')
    return folder


def test_pitfall_24_import_then_export_returns_the_same_files(released, tmp_path):
    output = tmp_path / "export"
    write_template(released, tmp_path / "template")
    model = load(released, mesh_of(2, 2))
    export(model, by_name(model).get, tmp_path / "template", output, stop_ids=(7, 5))

    assert {file.name for file in output.iterdir()} == {file.name for file in released.iterdir()} | {
        "generation_config.json"
    }
    for file in released.iterdir():
        if file.suffix == ".safetensors":
            before, after = (
                {n: (a.dtype, a.shape, a.tobytes()) for n, a in load_file(f).items()}
                for f in (file, output / file.name)
            )
            assert after == before
        elif file.name == INDEX:
            assert json.loads((output / INDEX).read_text()) == json.loads(file.read_text())
        else:
            assert (output / file.name).read_bytes() == file.read_bytes()
    assert load_reference(output).generation_config.eos_token_id == [7, 5]


def test_a_missing_shard_is_named(released):
    next(released.glob("*00002-of*")).unlink()
    with pytest.raises(Act3dError, match="00002-of-00002"):
        load(released)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(model_type="qwen3_5_moe"), "qwen3_5_moe"),
        (lambda config: config["text_config"].update(intermediate_size=64), r"mlp.*has shape"),
        (lambda config: config["vision_config"].update(depth=3), r"blocks\.2.*is missing"),
        (lambda config: config["vision_config"].update(depth=1), r"blocks\.1.*is unknown"),
        (lambda config: config["text_config"]["rope_parameters"].update(rope_type="yarn"), "yarn"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(released, change, message):
    config = json.loads((released / "config.json").read_text())
    change(config)
    (released / "config.json").write_text(json.dumps(config))
    with pytest.raises(Act3dError, match=message):
        load(released)


def test_a_hub_id_is_downloaded(random_model, monkeypatch):
    hub = {"Qwen/Qwen3.5-9B": str(random_model)}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: hub[name])
    assert model_folder("Qwen/Qwen3.5-9B", cache="") == random_model
    with pytest.raises(Act3dError, match="Qwen/Absent is no folder, and the Hugging Face hub"):
        model_folder("Qwen/Absent", cache="")


def test_a_mistyped_folder_is_not_sought_on_the_hub(tmp_path):
    with pytest.raises(Act3dError, match="no model folder"):
        model_folder(str(tmp_path / "absent"), cache="")
