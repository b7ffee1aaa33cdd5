PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q

.PHONY: demo test test-models test-long lint bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST) -n auto

test-models: .venv/installed-dev-llm
	$(PYTEST) -m "models and not long"

test-long: .venv/installed-dev-llm
	$(PYTEST) -n auto -m long

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev-llm
	$(BIN)/python -m benchmarks.matmul
	$(BIN)/python -m benchmarks.minilm

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/installed-dev-llm: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev,llm]"
	touch $@
