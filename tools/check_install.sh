#!/usr/bin/env bash
# tools/check_install.sh [SOURCE]
# Installs imoe beside torch in a new environment outside the checkout, and trains there as a user would.
# Only torch's release is chosen here. pip resolves all else as it does for a user, without constraints.txt.
# SOURCE is anything that pip takes, such as git+https://... By default it is a wheel built from the sdist.
# From the environment:
#   PYTHON  the interpreter, which needs the package `build`
#   TORCH   the torch to install first, by default the tested release
#   FULL    1 trains every quickstart to its end, and not only the language model's
#   WRAP    a command such as nice for each step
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
unset PYTHONPATH IMOE_OPS PIP_CONSTRAINT
unset PYTHONDONTWRITEBYTECODE  # pip compiles nothing here, and each process would compile torch again.
# With an empty cache, the op has to be compiled from the installed sources.
export PATH=$scratch/venv/bin:$PATH IMOE_CACHE_DIR=$scratch/cache
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

step pip install --quiet --no-compile "${TORCH:-$(grep '^torch==' "$root/constraints.txt")}"
before=$(torch_identity)
step pip install --quiet --no-compile "$source"
[[ $(torch_identity) == "$before" ]] || fail 'installing imoe replaced torch'
ls "$site/imoe/py.typed" "$site"/imoe-*.dist-info/licenses/LICENSE
if [[ $# == 0 ]]; then
    diff -r -x __pycache__ -x '*.so' -x configs "$root/imoe" "$site/imoe" || fail 'the wheel lacks files'
    diff -r -x __pycache__ "$root/configs" "$site/imoe/configs" || fail 'the wheel lacks configs'
fi

if ! python -c 'import cv2'; then
    echo 'OpenCV does not load here, so this follows the README for a server without libGL.' >&2
    step pip uninstall --quiet --yes opencv-python opencv-python-headless
    step pip install --quiet --no-compile 'opencv-python-headless<6'
fi

step imoe env | tee env.txt
expect '^imoe: .*/venv/' env.txt
expect '^ops: cpu$' env.txt
step imoe configs >configs.txt
expect '^moe_lm/quickstart  *A small Mixtral' configs.txt

step imoe train moe_lm/quickstart --cfg-options model_device=cpu
expect 'ops: cpu' work_dirs/moe_lm_quickstart/train.log
python - <<'END' || fail 'the language model did not reach a validation loss under 1.8'
import json

records = map(json.loads, open('work_dirs/moe_lm_quickstart/metrics.jsonl'))
loss = [record['loss'] for record in records if record['mode'] == 'val'][-1]
print(f'check_install: the validation loss is {loss:.3f}.')
assert loss < 1.8
END
step imoe generate work_dirs/moe_lm_quickstart --prompt 'def ' --max-new-tokens 8

options=(model_device=cpu)
[[ ${FULL:-} == 1 ]] || options+=(total_iters=20)
for family in uni_perceiver mae data2vec2; do
    step imoe train "$family/quickstart" --work-dir "work_dirs/$family" --cfg-options "${options[@]}"
    expect '"mode": "train"' "work_dirs/$family/metrics.jsonl"
    ls -d "work_dirs/$family"/checkpoints/iter_*
done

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

# The other tests run with the release of tokenizers that transformers needs, and this one with the newest.
step pip install --quiet --no-compile 'pytest<10'
cp "$root/tests/data/text/test_token_ids.py" .
step python -m pytest --quiet test_token_ids.py
echo "check_install: $source works."
