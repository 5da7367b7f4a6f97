#!/usr/bin/env bash
# Trains on whole GPU nodes, and queues itself again at the time limit. From a checkout that all nodes share:
#   sbatch --nodes=N --time=HH:MM:SS scripts/launch_slurm.sh TRAIN_ARGS...
#SBATCH --job-name=act3d
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes to end a step and save.
#SBATCH --signal=B:USR1@600
set -euo pipefail

# Slurm runs a copy of this file, so only the working directory can lead to the checkout.
if [[ -z ${SLURM_JOB_ID:-} || ! -f scripts/launch_slurm.sh ]]; then
  echo "Usage, from the checkout's root: sbatch --nodes=N scripts/launch_slurm.sh TRAIN_ARGS..." >&2
  exit 2
fi
scripts/setup.sh requirements.txt cuda

status=0 ending=''
trap 'ending=1' USR1
# Render workers need every core. The first task to exit with 75 must not get the others killed.
srun --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
  .venv/bin/python -u -m act3d_jax.train "$@" &
run=$!
wait "$run" || status=$?
if [[ $ending ]]; then
  scancel --signal=TERM "$SLURM_JOB_ID"
  # A run that is still busy a minute before the limit goes on from its last checkpoint.
  status=75
  if timeout "${GRACE_SECONDS:-540}" tail -f -s 0.1 --pid="$run" /dev/null; then
    wait "$run" && status=0 || status=$?
    [ "$status" != 143 ] || status=75 # Outside training there is nothing to save, and the signal ends it.
  fi
fi
[ "$status" != 75 ] || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
