#!/usr/bin/env bash
# Checks and times the accelerator that JAX finds. Usage: [PYTHON=...] accelerator_check.sh [--model=ID]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
if ! command -v "$python" >/dev/null; then
  echo "There is no $python. Make .venv with scripts/setup.sh, or set PYTHON." >&2
  exit 1
fi
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -m scripts.checks "$@"
