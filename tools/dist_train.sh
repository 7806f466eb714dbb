#!/usr/bin/env bash
# tools/dist_train.sh CONFIG NPROC [train.py options]
# From the environment: NNODES, NODE_RANK, MASTER_ADDR, PORT, MAX_RESTARTS, PYTHON.
set -euo pipefail
[ $# -ge 2 ] || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
exec "$(dirname "$0")/launch.sh" train "$2" "$1" "${@:3}"
