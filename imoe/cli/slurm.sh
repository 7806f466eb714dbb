# Runs a launcher on each node through srun, and queues the run again when Slurm's time limit stops it.
# Before this come two arrays: `request`, srun's options, and `launch`, the launcher's command line.
export IMOE_SUBMISSION="$HOSTNAME $$ $(date +%s)"  # A later job that has this name resumes the run.
max_requeues=${MAX_REQUEUES:-100}
read -ra extra <<< "${SRUN_ARGS:-}"

# Slurm starts one task on each node, and torchrun there starts a rank for each GPU. SIGUSR1 is ignored until
# training begins: a job too short to get that far would otherwise be requeued again and again.
on_each_node='
    trap "" USR1
    export NODE_RANK=$SLURM_NODEID PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    export MASTER_ADDR=$(scontrol show hostnames "${SLURM_STEP_NODELIST:-$SLURM_JOB_NODELIST}" | head -n 1)
    exec "$@"'
# The first task to end leaves the others a minute. If they were killed at once, srun would give that signal
# as its status, in place of the status that asks for a new job.
job=(srun "${request[@]}" --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=60 ${extra[@]+"${extra[@]}"}
    bash -c "$on_each_node" imoe "${launch[@]}")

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
