import fcntl
import os
from pathlib import Path

import jax
import pytest

# Commands that tests start in other processes still see one.
jax.config.update("jax_num_cpu_devices", 8)
# These models are so small that compiling them takes far longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

SHARED = Path(os.environ.get("ACT3D_SHARED", Path(__file__).parents[2] / "shared"))
SLOWEST = ("test_commands.py", "test_real_input.py", "test_hosts.py", "test_plan.py")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that the workers end together."""
    items.sort(key=lambda item: SLOWEST.index(item.path.name) if item.path.name in SLOWEST else len(SLOWEST))


def shared_folder(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs the real files in {SHARED / name}; set ACT3D_SHARED to their parent folder")
    return SHARED / name


@pytest.fixture(scope="session")
def sample_scenes():
    return shared_folder("samples/scenes")


@pytest.fixture(scope="session")
def qwen_files():
    return shared_folder("qwen3_5")


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    from tests.support.models import write_random_model

    return write_random_model(tmp_path_factory.mktemp("random_model"))


@pytest.fixture(scope="session")
def short_run(tmp_path_factory, worker_id):
    """A quickstart run that is just long enough for its policy to move and answer. The workers share it."""
    from tests.support.commands import SHORT_RUN, command

    folder = (
        tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "compiled"))  # For the later commands.
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
        with (folder / "short.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "short/export").exists():
                command("train", *SHORT_RUN, f"--workdir={folder}/short")
        yield folder / "short"


@pytest.fixture(scope="session")
def real_files(qwen_files, tmp_path_factory):
    """The 9B's config, tokenizer, chat template and preprocessor, without weights."""
    from tests.support.models import copy_real_files

    return copy_real_files(qwen_files, tmp_path_factory.mktemp("real_files"))


@pytest.fixture(scope="session")
def room_questions(tmp_path_factory):
    from act3d_jax.data.procedural import write_eval_rooms
    from act3d_jax.data.readers import read_questions

    return read_questions(write_eval_rooms(tmp_path_factory.mktemp("rooms"), seed=7, rooms=12))
