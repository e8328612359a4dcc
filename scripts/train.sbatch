#!/bin/bash
# Trains on several nodes, and requeues itself until the run is finished. The arguments go to `jaxlm train`:
#   sbatch --nodes 4 scripts/train.sbatch --config smollm2_135m --run-dir /shared/runs/smol --parallel.fsdp 8
#SBATCH --job-name=jaxlm
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

most_restarts=${JAXLM_MOST_RESTARTS:-20}

# --signal and a preemption's grace time warn only the trainers. If this shell is signalled too, the job is being
# cancelled, or Slurm is requeueing it by itself. The trap lets the trainers finish their save either way.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

srun jaxlm train "$@"
status=$?

# 75 is a lost host or an outage, and above 128 is a signal. A mistake (2) or a crash (1) would only repeat.
if (((status == 75 || status > 128) && ${SLURM_RESTART_COUNT:-0} < most_restarts)) && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
