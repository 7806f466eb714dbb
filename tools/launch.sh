#!/usr/bin/env bash
# `imoe launch` from this checkout. Python is $PYTHON, the active environment's, or that of `make setup`.
set -euo pipefail
root=$(cd -P "$(dirname "$0")/.." && pwd)
if [ -z "${PYTHON:-}${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] && [ -x "$root/.venv/bin/python" ]; then
    PYTHON=$root/.venv/bin/python
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python3}" -m imoe.cli launch "$@"
