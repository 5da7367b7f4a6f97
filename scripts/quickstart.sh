#!/usr/bin/env bash
# Sets up .venv and trains the quickstart. Usage: quickstart.sh [WORKDIR] [--config.NAME=VALUE ...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" requirements.txt
if [[ $# -gt 0 && $1 != -* ]]; then
  set -- "--workdir=$1" "${@:2}"
fi
exec "$root/.venv/bin/python" -m act3d_jax.train --config="$root/configs/quickstart.py" "$@"
