#!/bin/bash
# pmoe sbatch > train.sbatch
# sbatch train.sbatch RECIPE [key=value ...]
#
# Submit it where `pmoe` is on the PATH, with run.dir on a file system that all nodes share.
# Options given to sbatch override those below.
#SBATCH --job-name=pmoe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# On preemption or scancel, the job must outlast the ranks' last save.
trap : TERM
# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=60 pmoe train "$@"
status=$?

# SIGUSR1 came before the time limit, and the ranks saved. The same command resumes.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
