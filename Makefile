PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-gpu compiled lint check baseline

demo: .venv/installed
	$(BIN)/psgd-bench run quickstart

test: compiled
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not gpu"

test-all: compiled
	$(BIN)/pytest -q -n 2 --dist worksteal

test-gpu: compiled
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "make test-gpu needs a GPU, and torch finds no CUDA device")'
	$(BIN)/pytest -q -m gpu tests/gpu
	$(BIN)/python -m benchmarks.peers --device cuda --widths 256

# The tests start hundreds of processes, which may not be allowed to cache bytecode themselves.
compiled: .venv/installed
	$(BIN)/python -m compileall -q cli.py common psgd results runners suites

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright
	PYTHONPATH=.typing $(BIN)/lint-imports

check: .venv/installed
	$(BIN)/psgd-bench check ci --baseline .ci/baseline.json --device cpu

baseline: .venv/installed
	$(BIN)/psgd-bench baseline ci --to .ci/baseline.json --device cpu

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
