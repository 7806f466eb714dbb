#!/usr/bin/env bash
# Runs the tests marked `gpu` and the GPU benchmarks. Arguments go to pytest.
# It needs a CUDA build of torch, and nvcc. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z "${PYTHON:-}" ]]; then
    if [[ -x .venv/bin/python ]]; then PYTHON=.venv/bin/python; else PYTHON=python3; fi
fi

# Without this check the tests would skip, or pass on the twin, and the script would prove nothing.
"$PYTHON" - <<'END'
import sys

import torch

from imoe import ops

if not torch.cuda.is_available():
    sys.exit(f'torch {torch.__version__} finds no CUDA device.')
if ops.backend('cuda') != 'cuda':
    sys.exit(f'The CUDA kernels are not in use: {ops.fallback_reason()}')
END
"$PYTHON" -m pytest -m gpu "$@"
"$PYTHON" benchmarks/moe_layer.py --device cuda --rounds 30
"$PYTHON" benchmarks/lm_update.py --device cuda
