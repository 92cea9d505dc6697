#!/bin/bash
#SBATCH --array=0-5 --gpus-per-node=1 --cpus-per-task=5
#SBATCH --time=2:00:00 --requeue --open-mode=append
rates=(0.0005 0.002)
rate=${rates[SLURM_ARRAY_TASK_ID / 3]}
seed=$((SLURM_ARRAY_TASK_ID % 3))
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" d2dist train "$@" \
  optimizer.lr="$rate" train.seed="$seed" train.output_dir="sweep/lr${rate}_seed$seed"
