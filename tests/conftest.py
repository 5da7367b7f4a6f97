import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("ACT3D_SHARED", Path(__file__).parents[2] / "shared"))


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
