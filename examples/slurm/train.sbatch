#!/bin/bash
# Trains until the run is finished, and requeues itself as often as that takes:
#
#   sbatch [--nodes N] examples/slurm/train.sbatch RUN_DIR CONFIG [key=value ...]
#
#SBATCH --job-name=megalm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
run_dir=${1:?name the run folder} config=${2:?name the config}

# Pre-emption sends SIGTERM to this script too. If it exited then, the ranks would be killed while
# they save, so it only notes the signal. It does not requeue after one: Slurm requeues a
# pre-empted job itself, and a cancelled job must stay cancelled.
trap 'terminated=yes' TERM

newest() { printf '%s\n' "$run_dir"/checkpoints/step_* | tail -n 1; }
before=$(newest) status=0

srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    megalm train --config "$config" "run.dir=$run_dir" "${@:3}" || status=$?

# Requeue a run that was interrupted, or that failed after saving a new checkpoint. A job that
# failed without one would only fail again.
if ((status)); then
    [[ $(newest) != "$before" ]] || exit "$status"
elif [[ $(<"$run_dir/status") != interrupted ]]; then
    exit 0
fi
[[ -n ${terminated:-} ]] || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
