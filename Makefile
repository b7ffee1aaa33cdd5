PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q

.PHONY: demo test test-models test-long test-gpu lint bench bench-gpu traffic

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST) -n auto

test-models: .venv/installed-dev-llm
	$(PYTEST) -m "models and not long"

test-long: .venv/installed-dev-llm
	$(PYTEST) -n auto -m long

test-gpu: .venv/installed-gpu
	TEXPR_TEST_GPU=1 $(PYTEST) -n auto -m "not long" -k cuda

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev-llm
	$(BIN)/python -m benchmarks.matmul
	$(BIN)/python -m benchmarks.minilm

bench-gpu: .venv/installed-gpu
	$(BIN)/python -m benchmarks.gpu

traffic: .venv/installed-dev
	$(BIN)/python -m benchmarks.traffic

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev,cuda]"
	touch $@

.venv/installed-dev-llm: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev,cuda,llm]"
	touch $@

.venv/installed-gpu: .venv/installed-dev-llm
	$(BIN)/pip install -q torch transformers
	touch $@
