#!/usr/bin/env bash
# sbatch slurm.sbatch cluster.toml, from a folder that all machines share. It takes a task for each
# node of the file. A job that is pre-empted and requeued goes on from its last checkpoint.
#SBATCH --job-name=starling
#SBATCH --ntasks=3
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Task 0, which is the file's first node, runs on the first host.
HUB_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HUB_HOST HUB_LISTEN=0.0.0.0

starling certs "$1"
# For a loop of your own, run `python train.py` in place of `starling node`.
srun --kill-on-bad-exit=0 --wait=0 starling node "$1" --resume
