#!/usr/bin/env bash
# tools/check_oldest_torch.sh [PYTEST_ARGUMENT...]
# Runs a short set of tests on the oldest torch that setup.py accepts. It needs no GPU.
# Its environment takes about 6 GB. It is kept in imoe's cache folder, and reused while the requirements stay.
# From the environment: PYTHON, the interpreter of a new environment.
set -euo pipefail
cd -P "$(dirname "$0")/.."
python=${PYTHON:-python3}
oldest=$(sed -n "s/^ *'torch>=\([0-9]*\.[0-9]*\)'.*/\1/p" setup.py).0
cache=${IMOE_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/imoe}
venv=$cache/torch-$oldest-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')

short_set=(
    tests/parallel/test_layouts.py::test_each_kind_alone
    tests/parallel/test_unused.py
    tests/checkpoint/test_ranks.py::test_a_run_on_four_ranks_continues_in_any_layout
    tests/released/test_stored.py::test_a_checkpoint_resumes
    tests/ops/test_ffn.py::test_matches_a_loop_over_tokens
    tests/ops/test_ffn.py::test_other_dtypes
    tests/ops/test_permute.py
    -k 'not cuda'
)

install() (
    project=$(mktemp -d)
    trap 'rm -rf "$project"' EXIT
    # pip builds in the source folder, so it gets a copy. Only imoe's dependencies stay installed.
    cp -r setup.py pyproject.toml README.md LICENSE imoe configs "$project"
    # An old torch has its own Triton, and its own upper bound on setuptools.
    grep -vE '^(torch|triton|setuptools)==' constraints.txt >"$project/constraints.txt"
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --constraint "$project/constraints.txt" \
        "torch==$oldest" pytest hypothesis "$project"
    "$venv/bin/python" -m pip uninstall --quiet --yes imoe
)

wanted=$(cat setup.py constraints.txt | cksum)
if [[ ! -x $venv/bin/python || $(cat "$venv/requirements.stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing torch $oldest in $venv"
    install
    echo "$wanted" >"$venv/requirements.stamp"
fi

export PYTHONPATH=$PWD PATH=$venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE  # pip compiled nothing, and each process would compile torch again.
found=$(python -c 'import importlib.metadata as metadata; print(metadata.version("torch"))')
if [[ ${found%+*} != "$oldest" ]]; then
    echo "check_oldest_torch: $venv has torch $found, not $oldest. Delete it and run again." >&2
    exit 1
fi
echo "torch $found"
exec python -m pytest -p no:cacheprovider "${short_set[@]}" "$@"
