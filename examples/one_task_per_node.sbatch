#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=12
#SBATCH --time=4:00:00 --requeue --open-mode=append
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python tools/train_net.py --num-gpus 2 "$@"
