#!/usr/bin/env bash
# tools/slurm_train.sh PARTITION JOB_NAME CONFIG [train.py options]
# From the environment: NNODES (1), GPUS_PER_NODE (8), CPUS_PER_GPU (5), SAVE_SECONDS (300), MAX_REQUEUES (100),
# SRUN_ARGS, PORT, MAX_RESTARTS, PYTHON.
set -euo pipefail
[ $# -ge 3 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
export NNODES=${NNODES:-1}
export IMOE_SUBMISSION="$HOSTNAME $$ $(date +%s)"  # A later job that has this name resumes the run.
gpus=${GPUS_PER_NODE:-8}
save_seconds=${SAVE_SECONDS:-300}
max_requeues=${MAX_REQUEUES:-100}
if ! [[ $save_seconds =~ ^[0-9]+$ && $max_requeues =~ ^[0-9]+$ ]]; then
    echo "error: SAVE_SECONDS and MAX_REQUEUES: found '$save_seconds' and '$max_requeues', expected integers." >&2
    exit 2
fi
read -ra extra <<< "${SRUN_ARGS:-}"

# Slurm starts one task on each node, and torchrun there starts a rank for each GPU. SIGUSR1 is ignored until
# training begins: a job too short to get that far would otherwise be requeued again and again.
on_each_node='
    trap "" USR1
    export NODE_RANK=$SLURM_NODEID PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    export MASTER_ADDR=$(scontrol show hostnames "${SLURM_STEP_NODELIST:-$SLURM_JOB_NODELIST}" | head -n 1)
    exec "$@"'
job=(srun --partition="$1" --job-name="$2" --nodes="$NNODES" --ntasks-per-node=1 --gres="gpu:$gpus"
    --cpus-per-task=$((gpus * ${CPUS_PER_GPU:-5})) --kill-on-bad-exit=1 --signal="USR1@$save_seconds"
    ${extra[@]+"${extra[@]}"}
    bash -c "$on_each_node" imoe "$(cd "$(dirname "$0")" && pwd)/dist_train.sh" "$3" "$gpus" "${@:4}")

# srun answers SIGHUP and SIGTERM by killing its tasks, but passes SIGUSR1 and SIGUSR2 on. So it gets a process
# group of its own, out of the terminal's reach, and a request to stop reaches it as SIGUSR2.
stopping=
pass_on() { kill -s "$1" "${!:-}" 2> /dev/null || true; }
stop() { stopping=yes; pass_on USR2; }
interrupt() { if [ -n "$stopping" ]; then pass_on TERM; else stop; fi; }
trap stop HUP TERM USR2
trap interrupt INT
trap 'pass_on USR1' USR1

run_job() {
    set -m
    "${job[@]}" < /dev/null &
    local srun_pid=$!
    set +m
    while kill -0 "$srun_pid" 2> /dev/null; do
        wait "$srun_pid" || true  # A trap ends this early.
    done
    wait "$srun_pid"
}

out_of_time=$((128 + $(kill -l USR1)))
for ((requeues = ${SLURM_RESTART_COUNT:-0}; ; requeues++)); do
    status=0
    run_job || status=$?
    if [ "$status" != "$out_of_time" ] || [ -n "$stopping" ] || [ "$requeues" -ge "$max_requeues" ]; then
        exit "$status"
    fi
    echo "The run is saved, and the time limit is near. Queueing again ($((requeues + 1)) of $max_requeues)." >&2
    if [ -n "${SLURM_JOB_ID:-}" ]; then  # Inside an allocation, another srun would get no more time.
        scontrol requeue "$SLURM_JOB_ID" || echo 'Only a batch job can be requeued. --resume continues the run.' >&2
        exit "$status"
    fi
done
