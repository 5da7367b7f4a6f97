#!/usr/bin/env bash
# Makes .venv from a pinned requirements file and checks the GL libraries.
# Usage: setup.sh REQUIREMENTS [tpu|cuda]
set -euo pipefail
cd "$(dirname "$0")/.."
requirements=${1:-} extra=${2:-}
# uv only warns of an unknown extra, and JAX would then train on the CPU.
if [[ ! -f $requirements || ! $extra =~ ^(tpu|cuda)?$ ]]; then
  echo "Usage: setup.sh REQUIREMENTS [tpu|cuda]" >&2
  exit 2
fi
version=$(<.python-version)

# Installs Debian packages if that needs no password, and otherwise prints the command.
install_packages() {
  local root=()
  [ "$(id -u)" = 0 ] || root=(sudo -n)
  echo "Installing $*" >&2
  # A new cloud VM may list a dead repository, and its automatic upgrades hold apt's locks for minutes.
  "${root[@]}" apt-get update -qq >&2 || true
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=600 "$@" >&2 && return
  printf 'Run this, then try again:\n  sudo apt-get update && sudo apt-get install -y %s\n' "$*" >&2
  exit 1
}

if command -v dpkg-query >/dev/null; then
  missing=()
  # The last is for pyrender's window code, which it imports even when it draws off screen.
  for package in libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglu1-mesa libxrender1; do
    [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *"ok installed"* ]] || missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
fi

stamp=.venv/.installed-$(cat "$requirements" pyproject.toml .python-version <(pwd) | sha256sum | cut -c1-16)$extra
[ ! -e "$stamp" ] || exit 0

# uv installs many times faster than pip, and fetches the right Python where the machine has another.
uv=$(command -v uv || echo .tools/bin/uv)
if [ ! -x "$uv" ]; then
  # A version manager may have no python3 to offer for this folder's .python-version.
  python=$(cd / && python3 -c 'import sys; print(sys.executable)')
  "$python" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  "$python" -m venv .tools
  .tools/bin/pip install --quiet uv
fi
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-1}
[ -x .venv/bin/python ] || "$uv" venv --python "$version" .venv
# Resolved together, so that the pinned JAX decides the version of its plugin.
"$uv" pip install --python .venv --compile-bytecode --requirement "$requirements" --editable ".${extra:+[$extra]}"
touch "$stamp"
