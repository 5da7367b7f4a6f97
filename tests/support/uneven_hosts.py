"""Run on one host or two: rollouts and an update in which the last has ten times the work, and its faults.

Usage: python -m tests.support.uneven_hosts RUN OUTPUT
"""

import json
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh

from act3d_jax.data.readers import read_questions
from act3d_jax.errors import SharedError
from act3d_jax.learning.grpo import grpo_update
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.packing import Packer
from act3d_jax.model.architecture import Architecture
from act3d_jax.model.blueprint import abstract_model
from act3d_jax.model.loading import load_weights
from act3d_jax.rollout.arena import Arena, open_arena
from act3d_jax.runtime.cluster import join_cluster
from act3d_jax.runtime.config import load_config
from act3d_jax.runtime.mesh import make_mesh
from act3d_jax.scoring.judge import RuleJudge

EPISODES = 22


def main(run, output):
    join_cluster()
    me, two = jax.process_index(), jax.process_count() == 2
    mesh = make_mesh(2, 2) if two else make_mesh()
    # As on some TPU pods, tensor peers lie on different hosts.
    mesh = Mesh(mesh.devices.swapaxes(1, 2), mesh.axis_names, mesh.axis_types)
    config = load_config("quickstart", {"rollout.slots": 4, "grpo.updates": 1, "render.workers": 1})
    like = abstract_model(Architecture.read(run / "export"), config.model)
    model = load_weights(run / "export", like, mesh)
    questions = read_questions(next(run.glob("data/train*/questions.jsonl")))
    questions = list({question.mesh_path: question for question in questions}.values())  # A room each.
    own = [number for number in range(EPISODES) if not two or (number >= 2) == me]
    seen = {"own": [questions[number].mesh_path for number in own], "faults": {}}

    def play(arena, instead=None):
        chosen = {number: questions[number] for number in own}
        if instead and me:
            chosen[own[3]] = instead
        return arena.play(model, chosen, arena.limits, 0.7, jax.random.key(1))[0]

    def tokens(judged):
        return {number: one.transcript.token_ids for number, one in judged.items()}

    def fail(name, arena, question):
        start = time.monotonic()
        try:
            play(arena, question)
        except SharedError as error:
            seen["faults"][name] = str(error), time.monotonic() - start

    with open_arena(config, run / "export", RuleJudge(), mesh) as arena:
        pool = arena.environment.pool
        with mock.patch.object(pool, "view", wraps=pool.view) as view:
            judged = play(arena)
        seen["rendered"] = [call.args[0] for call in view.call_args_list]
        seen["frames"] = sum(len(one.transcript.frames) for one in judged.values())
        seen["callback"] = tokens(judged)

        if two:
            by_host = config.model_copy(
                update={"rollout": config.rollout.model_copy(update={"driver": "host"})}
            )
            driven = Arena(by_host, arena.environment, RuleJudge(), mesh)
            seen["host"] = tokens(play(driven))
            fail("raises under the host driver", driven, replace(questions[0], mesh_path="/absent.ply"))
            fail("raises", arena, replace(questions[0], mesh_path="/absent.ply"))
            (worker,) = pool._workers
            with mock.patch.object(worker, "_timeout", 0.05):  # No replacement can start so quickly.
                if me:
                    worker._socket.settimeout(0.05)
                    worker._process.send_signal(signal.SIGSTOP)
                fail("stalls", arena, questions[-1])
            with mock.patch.object(sys, "executable", "/bin/false"):
                fail("dies", arena, questions[-2])
            seen["afterwards"] = tokens(play(arena))

        image, observation = arena.environment.chat.image, arena.environment.observation_tokens()
        learner = Learner(model, config.grpo, arena.distribution(0.7), image, mesh)
        packer = Packer.choose(config, arena.shards.held, config.grpo_context, image, observation)
        transcripts = {number: one.transcript for number, one in judged.items()}
        advantages = np.random.default_rng(0).normal(size=EPISODES)
        seen["update"] = grpo_update(learner, model, packer, transcripts, advantages, config.grpo)
    (output / f"{me}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
