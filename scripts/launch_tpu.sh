#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch_tpu.sh NAME ZONE --workdir=gs://BUCKET/RUN TRAIN_ARGS...

Copies this checkout, less what git ignores, to ~/act3d_jax on every worker of an existing TPU VM pod. Sets it
up, starts `python -m act3d_jax.train` there, and follows their train.log. Exits with the trainer's
status; after 75 (preempted), run it again to resume. Ctrl-C only stops following. To save and stop:

  gcloud compute tpus tpu-vm ssh NAME --zone=ZONE --command='kill $(cat act3d_jax/train.pid)'

Paths in TRAIN_ARGS are the workers'. ACT3D_JUDGE_API_KEY and HF_TOKEN are sent along if set.
SHARED_WORKDIR=1 states that a workdir outside gs:// is the same folder on all workers.
END
}
fail() {
  echo "Error: $*" >&2
  exit 2
}

for word; do [[ $word != -h && $word != --help ]] || { usage && exit; }; done
[[ $# -ge 3 && $1 != -* && $2 != -* ]] || { usage >&2 && exit 2; }
name=$1 zone=$2
shift 2

workdir='' previous=''
for word; do
  [[ $word != --workdir=* ]] || workdir=${word#*=}
  [[ $previous != --workdir ]] || workdir=$word
  previous=$word
done
[[ $workdir == gs://?* || ${SHARED_WORKDIR:-} == 1 ]] ||
  fail "Pass --workdir=gs://BUCKET/RUN: every worker writes a part of each checkpoint, and a preempted pod" \
    "loses its disks. If the workdir is on a file system that all workers share, set SHARED_WORKDIR=1."

cd "$(dirname "$0")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
# The command travels as a file, which keeps the keys out of process lists and gcloud's logs.
umask 077
{
  for key in ACT3D_JUDGE_API_KEY HF_TOKEN; do
    [ -z "${!key:-}" ] || printf 'export %s=%q\n' "$key" "${!key}"
  done
  printf '%q ' .venv/bin/python -u -m act3d_jax.train "$@"
  # shellcheck disable=SC2016
  echo '& echo $! >train.pid; wait $!; echo $? >train.status; rm train.pid'
} >"$stage/train.command"
git ls-files -z --cached --others --exclude-standard | while IFS= read -rd '' file; do
  [ ! -e "$file" ] || printf '%s\0' "$file" # git still lists a file that was deleted since the last commit.
done | tar -cf "$stage/act3d_jax.tar" --null -T -
tar -rf "$stage/act3d_jax.tar" -C "$stage" train.command

on() {
  gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker="$1" \
    --command="set -e; mkdir -p act3d_jax; cd act3d_jax; $2"
}
# The trainer inherits the lock, so it lasts exactly as long as the run.
lock='exec 9>train.lock; flock -n 9 || { echo "Error: Training is already running here." >&2; exit 1; }'

gcloud compute tpus tpu-vm scp "$stage/act3d_jax.tar" "$name:" --zone="$zone" --worker=all --compress
on all "$lock; tar -xf ../act3d_jax.tar; rm ../act3d_jax.tar; scripts/setup.sh requirements.txt tpu"
# A call of its own, so that no worker starts and waits for one whose set-up failed.
on all "$lock; rm -f train.status; [ ! -e train.log ] || cat train.log >>earlier.log; : >train.log
  setsid nohup bash train.command >>train.log 2>&1 </dev/null &"
# The host that logs is JAX's process 0, which need not be worker 0.
# shellcheck disable=SC2016
on all 'flock train.lock true & tail -n +1 -f -s 0.1 --pid=$! train.log; exit "$(cat train.status || echo 1)"'
