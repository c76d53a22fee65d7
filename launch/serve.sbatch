#!/usr/bin/env bash
# Serves a model with one rank for each task, and drains before the time limit.
#   sbatch [SBATCH_FLAGS] launch/serve.sbatch MODEL [FLAGS]
# SBATCH_FLAGS replace the lines below. LOCKSTEP is the program, if it is not on PATH.
#
#SBATCH --job-name=lockstep
#SBATCH --ntasks=2
#SBATCH --time=4:00:00
# The ranks get SIGUSR1 two to three minutes before the limit. Allow for the longest answer.
#SBATCH --signal=USR1@120
set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID-} ]]; then
  echo "usage: sbatch [SBATCH_FLAGS] launch/serve.sbatch MODEL [FLAGS]" >&2
  exit 2
fi
if ! program=$(type -P "${LOCKSTEP:-lockstep}"); then
  echo "error: there is no program '${LOCKSTEP:-lockstep}'; set LOCKSTEP to its path" >&2
  exit 2
fi

echo "Rank 0 runs on $(hostname). To drain it sooner: scancel --signal=USR1 $SLURM_JOB_ID" >&2
# Some versions of srun do not inherit the cores of a task. Without --kill-on-bad-exit, a rank that
# is stopped would keep the job alive after the others have given up.
exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  --kill-on-bad-exit "$program" serve "$@"
