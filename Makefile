# Every target makes the environment it needs. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCHMARKS := $(filter-out __init__ timing memory real_training soak,$(basename $(notdir $(wildcard benchmarks/*.py))))

.PHONY: demo test lint bench

demo: $(VENV)/.runtime
	$(BIN)/python migrations/char_lm/train.py --steps 2000 --print-freq 200 --check-resume

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.development
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@
