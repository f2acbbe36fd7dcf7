#!/bin/bash
# sbatch examples/slurm.sbatch --model NAME --data /shared/book.txt --output /shared/run --micro-batch 2
#
# The arguments go to `naught train`, and --output must be a folder that all hosts share. Add your site's partition,
# account and environment. A job that is requeued goes on from its last checkpoint.
#
#SBATCH --job-name=naught
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:${PORT:-29400}" \
    -m naught train --resume --timeout 600 "$@"
