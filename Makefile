# Each target sets up what it needs, in .venv.
BOOTSTRAP ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
CORE := CMakeLists.txt $(wildcard csrc/*.* csrc/kernels/*)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= auto
# A worker keeps to a run of neighbouring tests, which share fixtures, until it has none left.
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test test-all lint docs bench fuzz gpu-check gpu-check-all study

demo: $(READY)
	$(BIN)/meshtwin mlp $(DEMO_MODEL) --mesh 8x4
	$(BIN)/meshtwin generate $(DEMO_MODEL) "What is the capital of France?" --mesh 8x4

# Hundreds of tests start a Python, and each would compile the package again where it may write no bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q src conformance
	$(PYTEST)

test-all: $(READY)
	$(PYTEST) -m 'not gpu'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(filter csrc/%,$(CORE)) tests/native/* src/meshtwin/backends/cuda/kernels/*
	$(BIN)/python -m mkdocs build --strict

docs: $(READY)
	$(BIN)/python docs/op_table.py
	$(BIN)/python docs/stubs.py
	$(BIN)/python -m mkdocs build --strict

bench: $(READY)
	$(BIN)/meshtwin bench

FUZZ_CALLS ?= 100000
fuzz: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-Ccmake.define.MESHTWIN_SANITIZE=ON -Cbuild-dir=build/sanitized-objects
	ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python tests/fuzz.py --calls $(FUZZ_CALLS) --core build/sanitized/meshtwin/_native*.so

# The MLP's recordings share most of their kernels with the benchmark, so a cold start compiles few.
gpu-check: $(READY)
	$(BIN)/python -m meshtwin.backends.cuda
	$(BIN)/meshtwin run --backend cuda conformance/harness.py check mlp2d
	$(BIN)/meshtwin bench llama-70b --backend cuda --rows 1 --rows 32 --rows 512 --repeats 20
	$(BIN)/meshtwin bench 1024x4096 --rows 1 --backend cuda --model random-llama-8b --mesh 1x1 --repeats 3

gpu-check-all: gpu-check
	$(BIN)/meshtwin run --backend cuda conformance/harness.py check
	$(BIN)/python -m pytest -m gpu

study: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" sh benchmarks/study.sh

# An exact PyTorch first, so that no other requirement pulls in another build.
$(READY): pyproject.toml $(CORE)
	test -x $(BIN)/python || $(BOOTSTRAP) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
