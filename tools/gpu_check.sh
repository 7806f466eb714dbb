#!/usr/bin/env bash
# tools/gpu_check.sh [--cpu] [PYTEST_ARGUMENT...]
# Builds the op's Triton and CUDA kernels, and runs the tests marked `gpu` and the GPU benchmarks. imoe need not be installed.
# A failed step does not stop the others. The status is 0 only if all pass.
# --cpu rehearses the same steps with the CPU op and small benchmarks, which says nothing about a GPU.
# From the environment: PYTHON; OUT, the folder for the log; TIME_LIMIT, in seconds for all steps together.
set -uo pipefail
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    sed -n '2,/^set /s/^# //p' "$0"
    exit
fi
root=$(cd -P "$(dirname "$0")/.." && pwd)
log=$(realpath -m "${OUT:-$root/work_dirs}/gpu_check.log")
time_limit=${TIME_LIMIT:-510}
if [[ ! $time_limit =~ ^[1-9][0-9]*$ ]]; then
    echo "gpu_check: TIME_LIMIT must be a number of seconds, not '$time_limit'." >&2
    exit 2
fi
if [[ -z ${PYTHON:-} ]]; then
    if [[ -x $root/.venv/bin/python ]]; then PYTHON=$root/.venv/bin/python; else PYTHON=python3; fi
fi
cd "$root" || exit
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [[ ${1:-} == --cpu ]]; then
    shift
    device=cpu
    title='CPU rehearsal (no GPU was checked)'
    op_selection=(-m 'not gpu and not slow' -k cpu)
    training_selection=(-m 'not gpu and not slow')
    layer_options=(--rounds 1 --shape 512 64 32 8 2)
    update_options=(--rounds 1 --no-compile)
else
    device=cuda
    title='GPU check'
    op_selection=(-m gpu --hypothesis-profile=few -n "$(nproc)")  # Triton compiles for each new size.
    training_selection=(-m gpu -n $((($(nproc) + 1) / 2)))
    layer_options=(--rounds 15)
    update_options=(--no-compile)  # Compiling the peer would take much of the time limit.
fi
pytest=("$PYTHON" -m pytest -q -rfEs --tb=short -p no:cacheprovider)
# Collecting all of tests/ would import packages that no GPU test needs.
mapfile -t training_tests < <(grep -rl --include='test_*.py' --exclude-dir=ops 'pytest\.mark\.gpu' tests)

find_packages='
import importlib.util, shutil, sys

NEEDS = {
    "every step": "torch numpy filelock",
    "the tests": "pytest xdist hypothesis",
    "training": "mmengine addict yapf platformdirs termcolor packaging rich yaml PIL safetensors tokenizers",
    "the benchmarks": "transformers tensorboard",
}
PIP_NAMES = {"yaml": "pyyaml", "PIL": "pillow", "xdist": "pytest-xdist"}

print("Python", sys.version.split()[0], "at", sys.executable)
missing = {user: [m for m in needs.split() if not importlib.util.find_spec(m)] for user, needs in NEEDS.items()}
if not shutil.which("ninja") and not importlib.util.find_spec("ninja"):
    missing["the build"] = ["ninja"]
for user, modules in missing.items():
    if modules:
        print(f"Missing for {user}: pip install", *(PIP_NAMES.get(module, module) for module in modules))
sys.exit(any(missing.values()))
'
find_device='
import sys, torch

print("torch", torch.__version__)
if sys.argv[1] == "cuda":
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. --cpu rehearses the steps without one.")
    print(torch.cuda.get_device_name(), "with compute capability", torch.cuda.get_device_capability())
'
build_op='
import shutil, sys, torch
from imoe.ops import backends, build

device = torch.device(sys.argv[1])
failed = False
for name in backends.candidates(device):
    if name == "cuda" and not shutil.which("nvcc"):
        print("ops: cuda is left out, since there is no nvcc")
        continue
    reason = backends.failure(device, name)
    print(f"ops: {name} cannot be used, because {reason}" if reason else f"ops: {name} works")
    build_log = (build.cache_dir() / build.library_name(device.type)).with_suffix(".log")
    if reason and name == device.type and build_log.exists():
        print(build_log.read_text(errors="replace"))
    failed = failed or bool(reason)
sys.exit(failed)
'

results=()
failures=0
running=

# step NAME PERCENT COMMAND...
# The command is stopped once that share of the time limit has gone, so a hang leaves time for the later steps.
step() {
    local name=$1 seconds=$((time_limit * $2 / 100 - SECONDS)) started=$SECONDS status result
    shift 2
    printf '\n== %s\n' "$name"
    timeout --kill-after 5 $((seconds > 0 ? seconds : 1)) "$@" </dev/null &
    running=$!
    wait "$running"
    status=$?
    running=
    case $status in
        0) result=passed ;;
        124) result='FAILED (out of time)' ;;
        *) result="FAILED (status $status)" ;;
    esac
    ((status == 0)) || failures=$((failures + 1))
    results+=("$(printf '%-22s %4d s  %s' "$name" $((SECONDS - started)) "$result")")
    return "$status"
}

interrupt() {
    # `timeout` has a process group of its own, which Ctrl-C does not reach.
    [[ -z $running ]] || kill "$running"
    echo "$title: interrupted. The log is $log"
    exit 130
}

mkdir -p "$(dirname "$log")" && : >"$log" || exit 2
exec > >(tee --ignore-interrupts "$log") 2>&1
logger=$!
trap 'exec >&- 2>&-; wait "$logger"' EXIT  # The last lines reach the log before the script ends.
trap interrupt INT TERM

step packages 5 "$PYTHON" -c "$find_packages"
# Without a device the tests would skip, and so seem to pass.
if step device 15 "$PYTHON" -c "$find_device" "$device"; then
    step 'op build' 25 "$PYTHON" -c "$build_op" "$device"
    step 'op tests' 50 "${pytest[@]}" "${op_selection[@]}" tests/ops "$@"
    step 'training tests' 85 "${pytest[@]}" "${training_selection[@]}" "${training_tests[@]}" "$@"
    step 'moe_layer benchmark' 93 "$PYTHON" -m benchmarks.moe_layer --device "$device" "${layer_options[@]}"
    step 'lm_update benchmark' 100 "$PYTHON" -m benchmarks.lm_update --device "$device" "${update_options[@]}"
fi

printf '\n== summary\n'
printf '%s\n' "${results[@]}"
if ((failures)); then verdict=FAILED; else verdict=passed; fi
echo "$title: $verdict after $SECONDS s. The log is $log"
((failures == 0))
