PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: demo test test-all test-unit deepspeed docs bench faults install-check gpu-check test-torch

demo: $(VENV)/.ready
	$(BIN)/naught train

test: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist loadfile $(CASES) $(ARGS)

test-all: CASES := --every-case
test-all: test

docs: $(VENV)/.ready
	$(BIN)/pytest -q tests/unit/test_docs.py
	$(BIN)/zensical build --clean --strict

test-unit: $(VENV)/.ready
	$(BIN)/pytest -q -n 2 tests/unit $(ARGS)

# With DeepSpeed installed, the tests that compare naught with it run instead of skipping.
deepspeed: $(VENV)/.deepspeed

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/peers/suite.py --json runs/bench-$$(git rev-parse --short HEAD).json
	$(BIN)/python benchmarks/peers/link.py
	$(BIN)/python benchmarks/scaling.py

faults: $(VENV)/.ready
	$(BIN)/python benchmarks/faults/run.py

install-check:
	$(PYTHON) tests/scripts/install_check.py --torch $(TORCH)

# Installs nothing, so that it runs with no network: it takes the project's environment if there is one.
gpu-check:
	$(if $(wildcard $(VENV)/.ready),$(BIN)/python,$(PYTHON)) tests/scripts/gpu_check.py $(ARGS)

# The engine's tests on another release of torch, in an environment of its own: make test-torch TORCH=2.14.1
TORCH_VERSION = $(patsubst torch==%,%,$(TORCH))
TORCH_VENV ?= $(VENV)-torch-$(TORCH_VERSION)
TESTS ?= tests/unit tests/distributed
test-torch:
	test -x $(TORCH_VENV)/bin/python || $(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install -q --no-compile "torch==$(TORCH_VERSION)" -e ".[dev]"
	$(TORCH_VENV)/bin/pytest -q $(TESTS) $(ARGS)

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH)
	$(BIN)/pip install -q --no-compile $(TORCH) -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true  # on all cores; some packages ship files for other Pythons
	touch $@

$(VENV)/.deepspeed: $(VENV)/.ready
	$(BIN)/pip install -q ninja py-cpuinfo setuptools wheel
	$(BIN)/pip install -q --no-build-isolation $(TORCH) deepspeed~=0.20.3
	touch $@

$(VENV)/.peers: $(VENV)/.deepspeed
	$(BIN)/pip install -q --no-build-isolation $(TORCH) fairscale
	touch $@
