"""Prints the resident memory, in bytes, that one SFT update on a full row adds to this process.

Usage: python -m tests.support.measured_update --config=...
"""

import ctypes
import gc
import re
from pathlib import Path

import jax
import numpy as np

from act3d_jax.episode.play import Transcript
from act3d_jax.learning.forecast import model_facts
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.packing import Packer
from act3d_jax.learning.sft import sft_batch
from act3d_jax.model.blueprint import abstract_model
from act3d_jax.model.distribution import Distribution
from act3d_jax.runtime.cli import make_parser, parse_with_config
from act3d_jax.runtime.mesh import make_mesh


def memory(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    config = parse_with_config(make_parser("", "", ""), None)[1]
    architecture, image, observation = model_facts(config)
    like, tokens = abstract_model(architecture, config.model), config.env.context
    distribution = Distribution(np.float32(1), np.ones(architecture.text.vocab, bool))
    packer = Packer.choose(config, 1, tokens, image, observation)
    batch = sft_batch([Transcript([9] * tokens, [0] + [1] * (tokens - 1), [0.0] * tokens)], packer)
    programs = None

    def update():
        nonlocal programs
        model = jax.tree.map(lambda leaf: jax.device_put(np.full(leaf.shape, 0.01, leaf.dtype)), like)
        learner = Learner(model, config.sft, distribution, image, make_mesh())
        programs = learner._programs = programs or learner._programs
        learner.update(batch)

    update()  # The compiler's memory is not the run's.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    update()
    print(memory("VmHWM") - before)


if __name__ == "__main__":
    main()
