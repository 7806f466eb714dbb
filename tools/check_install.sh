#!/usr/bin/env bash
# tools/check_install.sh [SOURCE]
# Installs imoe beside torch in a new environment outside the checkout, and trains there as a user would.
# SOURCE is anything that pip takes, such as git+https://... By default it is a wheel built from the sdist.
# From the environment: PYTHON, which needs the package `build`; WRAP, a command such as nice for each step.
set -euo pipefail
root=$(cd -P "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
source=${1:-}
[[ ! -e $source ]] || source=$(realpath "$source")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step() { echo "+ $*" >&2; ${WRAP:-} "$@"; }
fail() { echo "check_install: $*" >&2; exit 1; }
expect() { grep -q -- "$1" "$2" || fail "$2 lacks '$1'"; }
# Installing the same release again would still change the file's time.
torch_identity() { ls -di "$site"/torch-*.dist-info; date -r "$site/torch/__init__.py"; }

if [[ -z $source ]]; then
    step "$python" -m build --quiet --outdir "$scratch/dist" "$root"
    source=$(echo "$scratch"/dist/*.whl)
fi
step "$python" -m venv "$scratch/venv"
mkdir "$scratch/project"
cd "$scratch/project"
unset PYTHONPATH IMOE_OPS
# With an empty cache, the op has to be compiled from the installed sources.
export PATH=$scratch/venv/bin:$PATH IMOE_CACHE_DIR=$scratch/cache
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

step pip install --quiet --no-compile --constraint "$root/constraints.txt" torch
before=$(torch_identity)
# Without its pin, so that nothing but imoe's own requirements keeps torch in place.
grep -v '^torch==' "$root/constraints.txt" >"$scratch/constraints.txt"
step pip install --quiet --no-compile --constraint "$scratch/constraints.txt" "$source"
[[ $(torch_identity) == "$before" ]] || fail 'installing imoe replaced torch'
ls "$site/imoe/py.typed" "$site"/imoe-*.dist-info/licenses/LICENSE
if [[ $# == 0 ]]; then
    diff -r -x __pycache__ -x '*.so' -x configs "$root/imoe" "$site/imoe" || fail 'the wheel lacks files'
    diff -r -x __pycache__ "$root/configs" "$site/imoe/configs" || fail 'the wheel lacks configs'
fi

step imoe env | tee env.txt
expect '^imoe: .*/venv/' env.txt
expect '^ops: cpu$' env.txt
step imoe configs >configs.txt
expect '^moe_lm/quickstart  *A small Mixtral' configs.txt

step imoe train moe_lm/quickstart --cfg-options total_iters=10 model_device=cpu
expect 'ops: cpu' work_dirs/moe_lm_quickstart/train.log
step imoe generate work_dirs/moe_lm_quickstart --prompt 'def ' --max-new-tokens 8

cat >mine.py <<'END'
_base_ = 'imoe::moe_lm/quickstart.py'
model = dict(moe=dict(num_experts=4))
model_device = 'cpu'
total_iters = 4
END
step imoe launch train 2 mine.py
expect 'ops: cpu' work_dirs/mine/train.log
expect 'num_experts=4' work_dirs/mine/config.py
step imoe report work_dirs/moe_lm_quickstart work_dirs/mine -o report.html
expect '<svg' report.html
echo "check_install: $source works."
