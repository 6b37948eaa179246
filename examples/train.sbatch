#!/bin/bash
# sbatch examples/train.sbatch --remote s3://bucket/train --cache /tmp/cache --checkpoint run.pt
#
# Slurm starts one torchrun on each node, and torchrun starts one rank for each GPU.
# Submit it from the repository's root, on a file system that all nodes share.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# A new store for each restart: the shared one keeps the addresses of the dead ranks.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# Without srun, only the first node would run anything.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --max-restarts=3 \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$first_node:${RENDEZVOUS_PORT:-29400}" \
    --rdzv-id="$SLURM_JOB_ID" \
    examples/train_ddp.py "$@"
