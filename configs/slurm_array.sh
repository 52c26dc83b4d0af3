#!/usr/bin/env bash
# A cohort as a Slurm array with one job per sample, and then one job that combines them:
#   array=$(sbatch --parsable --array=1-2 configs/slurm_array.sh configs/cohort.yaml out/cohort)
#   sbatch --dependency=afterany:$array configs/slurm_array.sh configs/cohort.yaml out/cohort
# The second job also completes any sample that reached its time limit. The thread count follows --cpus-per-task.
#SBATCH --job-name=spatialdeconv
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

arguments=(run -c "${1:-configs/cohort.yaml}" -o "${2:-out/cohort}")
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    arguments+=(--sample-index "$SLURM_ARRAY_TASK_ID")
fi
# With exec, Slurm's signals reach the program, and the job's exit status is the program's.
exec spatialdeconv "${arguments[@]}"
