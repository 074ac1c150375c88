PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-simulated test-cuda gpu-check lint docs bench

demo: .venv/.has-base
	$(BIN)/truestep train demo

# The tests start many Pythons, which would each compile the source if it has no bytecode.
test: .venv/.has-dev
	$(BIN)/python -m compileall -q src tests/support benchmarks
	$(BIN)/pytest -n 3 --dist worksteal
	$(MAKE) test-simulated
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pytest -m cuda; fi

test-simulated: .venv/.has-dev
	$(BIN)/pytest --simulated -n 2 --dist worksteal

test-cuda: .venv/.has-dev
	$(BIN)/pytest -m cuda

gpu-check: .venv/.has-dev .venv/.has-bench
	$(BIN)/python -m benchmarks.gpu_check

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.has-docs
	$(BIN)/python scripts/build_docs.py

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks.peers

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
