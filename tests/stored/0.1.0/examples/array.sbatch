#!/usr/bin/env bash
# One task for each line of a list of scans:
#   sbatch --array=1-"$(wc -l < scans.txt)"%50 array.sbatch scans.txt ATLASES OUTPUT_FOLDER
#SBATCH --job-name=atlasfuse
#SBATCH --cpus-per-task=2
#SBATCH --mem=6G
#SBATCH --time=30
set -euo pipefail
list=$1 atlases=$2 out=$3

scan=$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$list")
# atlasfuse takes its thread count from --cpus-per-task.
atlasfuse segment --target "$scan" --atlases "$atlases" --work "$out/work" -o "$out/$(basename "$scan")"
