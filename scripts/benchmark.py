#!/usr/bin/env python3
"""Time this project against transformers' PyTorch Qwen3.5, on the same scripted work."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

# Python puts this script's folder on the path, but `scripts.benchmarks` is found from the one above.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from act3d_jax.errors import Act3dError
from scripts.benchmarks import SIDES
from scripts.benchmarks.sizes import SIZES


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    grpo = parser.add_subparsers(dest="benchmark", required=True).add_parser(
        "grpo",
        help="one whole GRPO step: rollout and four updates",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    grpo.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    grpo.add_argument("--groups", type=positive, default=2, help="groups of 8 episodes")
    grpo.add_argument("--repeats", type=positive, default=1, help="timed steps for each side and type")
    grpo.add_argument(
        "--dtypes", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16"], help="compute types"
    )
    grpo.add_argument("--size", choices=SIZES, default="paper", help="tiny only checks that it runs")
    grpo.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="the ratio needs both")
    return parser.parse_args()


def as_table(report: dict[str, Any]) -> str:
    columns = {
        f"{side} {dtype}": figures
        for side, runs in report["sides"].items()
        for dtype, figures in runs.items()
    }
    lines = [
        f"On the {report['platform'].upper()}: "
        + ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in report["work"].items()),
        " " * 24 + "".join(f"{title:>20}" for title in columns),
    ]
    for name in dict.fromkeys(name for figures in columns.values() for name in figures):
        cells = (f"{figures[name]:,.2f}" if name in figures else "-" for figures in columns.values())
        lines.append(f"{name:<24}" + "".join(f"{cell:>20}" for cell in cells))
    if "ratio" in report:
        lines.append(f"ratio: {report['ratio']:.2f} (the baseline's seconds over ours, each at its fastest)")
    return "\n".join(lines)


def main() -> None:
    arguments = parse_arguments()
    # Imported late, so that --help does not wait for the mesh libraries.
    from scripts.benchmarks.comparison import compare

    try:
        report = compare(
            arguments.sides, arguments.dtypes, SIZES[arguments.size], arguments.groups, arguments.repeats
        )
    except Act3dError as error:
        sys.exit(f"Error: {error}")
    print(json.dumps(report) if arguments.json else as_table(report))


if __name__ == "__main__":
    main()
