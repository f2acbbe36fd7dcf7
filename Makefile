PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: demo test gpu-check

demo: $(VENV)/.ready
	$(BIN)/naught train

test: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

# Installs nothing, so that it runs with no network: it takes the project's environment if there is one.
gpu-check:
	PYTHONPATH=src $(if $(wildcard $(VENV)/.ready),$(BIN)/python,$(PYTHON)) tests/gpu_check.py

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -e ".[dev]"
	touch $@
