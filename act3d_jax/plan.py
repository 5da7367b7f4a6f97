"""Says how much memory a config takes on each device of a topology, without loading the model."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from act3d_jax.runtime.cli import make_parser, parse_with_config, run_command
from act3d_jax.runtime.schema import Config

if TYPE_CHECKING:
    from act3d_jax.learning.forecast import Forecast
    from act3d_jax.learning.planning import Phase

_PARTS = ("weights", "optimizer", "reference", "gradient", "batch", "decoding weights", "cache")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("plan", __doc__, "--config=configs/grpo_mixed.py --topology=v6e-16")
    parser.add_argument(
        "--topology",
        default="local",
        help="such as v6e-16, v5p-16 or h100-4 (default: this machine's devices)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags, config = parse_with_config(parser, arguments)

    # Imported here, so that --help and a misspelt setting answer at once.
    from act3d_jax.runtime.topology import open_topology

    hardware, devices = open_topology(flags.topology)
    from act3d_jax.learning.forecast import forecast

    result = forecast(config, hardware, devices)
    print(json.dumps(_as_object(result, config), indent=2) if flags.json else _as_text(result, config))
    if not (result.fits or flags.json):
        sys.exit(1)


def _as_object(result: Forecast, config: Config) -> dict[str, Any]:
    return {
        "bytes_per_device": max(phase.total for phase in result.phases),
        "fits": result.fits,
        "limit_per_device": result.hardware.memory,
        "estimated": result.estimated,
        "concurrent_episodes": next(phase.episodes for phase in result.phases if phase.episodes is not None),
        "mesh": dict(result.mesh.shape),
        "advice": _advice(result, config),
        "phases": {
            phase.name: {
                "tokens": phase.tokens,
                "concurrent_episodes": phase.episodes,
                "resident": phase.resident,
                "temporaries": phase.temporaries,
                "bytes_per_device": phase.total,
            }
            for phase in result.phases
        },
    }


def _as_text(result: Forecast, config: Config) -> str:
    from act3d_jax.runtime.hardware import GIB
    from act3d_jax.runtime.mesh import describe

    def gib(size: int | None) -> str:
        return "" if size is None else f"{size / GIB:.2f}"

    def column(phase: Phase) -> list[str]:
        sizes = [*map(phase.resident.get, _PARTS), phase.temporaries, phase.total]
        return [
            phase.name,
            *map(gib, sizes),
            str(phase.tokens),
            "" if phase.episodes is None else str(phase.episodes),
        ]

    temporaries = "temporaries (estimate)" if result.estimated else "temporaries"
    names = ["GiB a device", *_PARTS, temporaries, "total", "longest episode", "concurrent episodes"]
    rows = zip(names, *map(column, result.phases), strict=True)
    return "\n".join(
        [
            f"{result.hardware} as {describe(result.mesh)}. Attention: {result.kernels}.\n",
            *(f"{name:<24}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in rows),
            "",
            _advice(result, config) or ("It fits." if result.hardware.memory else "A CPU states no limit."),
        ]
    )


def _advice(result: Forecast, config: Config) -> str | None:
    from act3d_jax.runtime.mesh import batch_shards

    if result.fits:
        return None
    failing = (phase for phase in result.phases if not phase.fits(result.hardware.memory))
    phase = max(failing, key=lambda phase: phase.total)
    rollout, memory = phase.episodes is not None, result.hardware.memory or 0
    # Shorter or fewer episodes are no use if the model's state alone is too large.
    room = sum(size for part, size in phase.resident.items() if part != "cache") < memory
    slots = (phase.episodes or 0) // batch_shards(result.mesh)
    remedies = {
        f"rollout.slots={config.rollout.slots} to 0, which sizes the cache": rollout and config.rollout.slots,
        f"rollout.slots to less than {slots}": not config.rollout.slots and slots > 1,
        f"packing.rows={config.packing.rows} to 1": room and not rollout and config.packing.rows > 1,
        "model.remat to True": room and not rollout and not config.model.remat,
        f"mesh.tensor={config.mesh.tensor} to 0": config.mesh.tensor,
        f"mesh.fsdp={config.mesh.fsdp} to 0": config.mesh.fsdp,
        "lora.rank to 16, which trains adapters only": not config.lora.rank and "optimizer" in phase.resident,
        f"{'grpo.tokens' if phase.name.startswith('grpo') else 'env.context'} to less": room,
        "model.path to a smaller model": True,
        "the topology to a larger one": True,
    }
    lines = [f"The {phase.name} does not fit. Change one of:"]
    return "\n  ".join(lines + [remedy for remedy, helps in remedies.items() if helps])


if __name__ == "__main__":
    run_command(main)
