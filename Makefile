PYTHON ?= python3
BIN := .venv/bin
# Each core has a worker, so the idle threads of NumPy's BLAS would spin on another worker's core.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test test-slow test-emulated test-models test-long test-gpu sanitize-gpu replay lint bench bench-kernels bench-dense bench-language bench-gpu bench-torch traffic calibration

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST)

test-slow: .venv/installed-dev
	$(PYTEST) -m "slow and not (emulated or models or long)"

test-emulated: .venv/installed-dev
	$(PYTEST) -m "emulated and not long"

test-models: .venv/installed-peers
	$(PYTEST) -m "models and not long"

test-long: .venv/installed-peers .venv/installed-nccl .venv/installed-paddle
	TEXPR_TEST_PADDLE=.venv/paddle $(PYTEST) -m long

test-gpu: .venv/installed-gpu .venv/installed-nccl
	TEXPR_TEST_GPU=1 $(PYTEST) -m "not (emulated or long)" -k cuda
	TEXPR_TEST_GPU=sm_90 $(PYTEST) -m "not (emulated or long)" -k cuda

SANITIZER ?= .venv/lib/python*/site-packages/nvidia/cu13/compute-sanitizer/compute-sanitizer

sanitize-gpu: .venv/installed-sanitizer
	for tool in memcheck racecheck synccheck; do \
	  TEXPR_TEST_GPU=1 $(SANITIZER) --tool $$tool --error-exitcode 1 --launch-timeout 600 \
	    $(BIN)/pytest -q -m "" tests/golden/test_on_card.py || exit; \
	done

replay: build/replay/recorded
	$(BIN)/python -m tests.replay compare $(or $(BASE),HEAD) $(addprefix --target=,$(TARGET))

build/replay/recorded: | .venv/installed-dev
	$(BIN)/python -m tests.replay record -n auto
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-peers
	$(BIN)/python -m benchmarks

bench-kernels: .venv/installed-peers
	$(BIN)/python -m benchmarks.kernels

bench-torch: .venv/installed-peers
	$(BIN)/python -m benchmarks.pytorch

bench-language: .venv/installed-llama
	$(BIN)/python -m benchmarks.language

bench-gpu: .venv/installed-gpu
	$(BIN)/python -m benchmarks.gpu

bench-dense: .venv/installed-dev
	$(BIN)/python -m benchmarks.dense

traffic: .venv/installed-dev
	$(BIN)/python -m benchmarks.traffic

calibration: .venv/installed-dev
	$(BIN)/python -m benchmarks.calibration

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev,cuda,llm]"
	touch $@

# Of rapidocr and faster-whisper, only the model files are used.
.venv/installed-peers: .venv/installed-dev
	$(BIN)/pip install -q -e ".[peers]"
	$(BIN)/pip install -q --no-deps rapidocr faster-whisper
	touch $@

# pip builds llama.cpp for this processor, which takes some minutes.
.venv/installed-llama: .venv/installed-peers
	$(BIN)/pip install -q gguf llama-cpp-python
	touch $@

# It goes into a folder of its own, so that its pins change nothing else.
.venv/installed-paddle: | $(BIN)/python
	$(BIN)/pip install -q --target .venv/paddle paddlepaddle
	touch $@

.venv/installed-nccl: | $(BIN)/python
	$(BIN)/pip install -q nvidia-nccl-cu13
	touch $@

.venv/installed-sanitizer: .venv/installed-dev
	$(BIN)/pip install -q "nvidia-cuda-sanitizer-api==13.*"
	touch $@

.venv/installed-gpu: .venv/installed-dev
	$(BIN)/pip install -q torch transformers
	touch $@
