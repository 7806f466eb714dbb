# Every target but test-oldest-torch first sets up .venv, which takes a moment when there is nothing to do.
# PYTHON chooses the interpreter of a new .venv: make setup PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow test-install test-oldest-torch lint bench
.NOTPARALLEL:

setup:
	@$(PYTHON) tools/setup_venv.py

demo: setup
	$(BIN)/python tools/train.py configs/moe_lm/quickstart.py --work-dir work_dirs/demo --resume
	$(BIN)/imoe generate work_dirs/demo --prompt "def "

test: setup
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-slow: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# SOURCE is what pip installs, by default a wheel built here: make test-install SOURCE=git+file://$PWD
test-install: setup
	PYTHON=$(BIN)/python tools/check_install.sh $(SOURCE)

test-oldest-torch:
	PYTHON=$(PYTHON) tools/check_oldest_torch.sh

lint: setup
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy

# BENCH chooses benchmarks and options: make bench BENCH="moe_layer lm_update --device cuda"
bench: setup
	@$(BIN)/python -m benchmarks $(BENCH)
