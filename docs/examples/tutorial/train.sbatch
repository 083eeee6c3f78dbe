#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
nodes=$SLURM_JOB_NUM_NODES

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    torchkeel-run \
    --nnodes="$((nodes > 1 ? nodes - 1 : 1)):$nodes" \
    --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$head:${PORT:-29400}" \
    --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=5 \
    --on-stall=exit \
    -m torchkeel.contract run train.py "$@"
