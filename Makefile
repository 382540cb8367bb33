PYTHON ?= python3
BIN := .venv/bin

FLOORS := .venv/floors
# Between them, these use every dependency.
FLOOR_TESTS := tests/test_cli.py tests/test_packaging.py tests/test_release_2.py tests/psgd/test_reference.py \
	tests/suites/data tests/suites/format tests/results/report tests/results/analysis/test_statistics.py \
	tests/runners/rounds/test_searches.py tests/runners/test_tracking.py tests/runners/workers/test_cluster.py

.PHONY: demo test test-slow test-all test-gpu wheels floors compiled lint check baseline

demo: .venv/installed
	$(BIN)/psgd-bench run quickstart

test: compiled
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not gpu"

test-slow: compiled
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not gpu"

test-all: test test-slow

# It makes no .venv, as a machine with a GPU has its own torch, and may have no network.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

wheels: .venv/installed
	$(BIN)/python -m benchmarks.gpu.wheels

# A second environment has the lowest versions that we allow, and borrows the rest, such as torch, from the first.
floors: compiled
	$(BIN)/python -m venv --clear $(FLOORS)
	$(BIN)/python .ci/floors.py > $(FLOORS)/pins.txt
	$(BIN)/python -c 'import torch, pathlib; print(pathlib.Path(torch.__file__).parents[1])' \
		> "$$($(FLOORS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(FLOORS)/bin/pip install --quiet --no-deps --ignore-installed -r $(FLOORS)/pins.txt
	$(FLOORS)/bin/pip install --quiet --no-warn-conflicts -r $(FLOORS)/pins.txt -e . pytest-xdist build
	$(FLOORS)/bin/python -m pytest -q -n 2 --dist worksteal -m "not slow and not gpu" $(FLOOR_TESTS)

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
