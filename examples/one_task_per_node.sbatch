#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=8
#SBATCH --time=4:00:00 --requeue --open-mode=append
srun python tools/train_net.py --num-gpus 2 "$@"
