#!/usr/bin/env bash
# tools/slurm_train.sh PARTITION JOB_NAME CONFIG [train.py options]
# From the environment: NNODES (1), GPUS_PER_NODE (8), CPUS_PER_GPU (5), SAVE_SECONDS (300), MAX_REQUEUES (100),
# SRUN_ARGS, PORT, MAX_RESTARTS, PYTHON.
set -euo pipefail
[ $# -ge 3 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
export NNODES=${NNODES:-1}
gpus=${GPUS_PER_NODE:-8}
save_seconds=${SAVE_SECONDS:-300}
if ! [[ $save_seconds =~ ^[0-9]+$ && ${MAX_REQUEUES:-} =~ ^[0-9]*$ ]]; then
    echo "error: SAVE_SECONDS and MAX_REQUEUES: found '$save_seconds' and '${MAX_REQUEUES:-}', expected integers." >&2
    exit 2
fi

tools=$(cd -P "$(dirname "$0")" && pwd)
request=(--partition="$1" --job-name="$2" --nodes="$NNODES" --gres="gpu:$gpus"
    --cpus-per-task=$((gpus * ${CPUS_PER_GPU:-5})) --signal="USR1@$save_seconds")
launch=("$tools/dist_train.sh" "$3" "$gpus" "${@:4}")
source "$tools/../imoe/cli/slurm.sh"
