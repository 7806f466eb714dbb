#!/usr/bin/env bash
# tools/slurm_train.sh PARTITION JOB_NAME CONFIG [train.py options]
# From the environment: NNODES (1), GPUS_PER_NODE (8), CPUS_PER_GPU (5), SRUN_ARGS, PORT, MAX_RESTARTS, PYTHON.
set -euo pipefail
[ $# -ge 3 ] || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
export NNODES=${NNODES:-1}
gpus=${GPUS_PER_NODE:-8}
read -ra extra <<< "${SRUN_ARGS:-}"

# Slurm starts one task on each node, and torchrun there starts a rank for each GPU.
on_each_node='
    export NODE_RANK=$SLURM_NODEID PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    export MASTER_ADDR=$(scontrol show hostnames "${SLURM_STEP_NODELIST:-$SLURM_JOB_NODELIST}" | head -n 1)
    exec "$@"'
exec srun --partition="$1" --job-name="$2" --nodes="$NNODES" --ntasks-per-node=1 --gres="gpu:$gpus" \
    --cpus-per-task=$((gpus * ${CPUS_PER_GPU:-5})) --kill-on-bad-exit=1 ${extra[@]+"${extra[@]}"} \
    bash -c "$on_each_node" imoe "$(cd "$(dirname "$0")" && pwd)/dist_train.sh" "$3" "$gpus" "${@:4}"
