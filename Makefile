# Each target makes the environment that it needs. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `step` comes last, since it fails if it misses a target.
BENCHMARKS := growth protect recomputation optimizers kernels ops extensions layer_norm ddp step

.PHONY: demo test quick lint bench gpu versions

demo: $(VENV)/.runtime
	$(BIN)/python migrations/char_lm/train.py --steps 2000 --print-freq 200 --check-resume

test: lint
	tests/run.sh $(BIN)/python

quick: $(VENV)/.development
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow and not gpu"

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.development
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# Everything that needs a GPU. It runs in the current environment, which has the right torch.
gpu:
	$(PYTHON) -c "import torch; torch.zeros(1, device='cuda')"
	$(PYTHON) -m pytest -q -m gpu
	for name in $(filter-out ddp,$(BENCHMARKS)); do $(PYTHON) -m benchmarks.$$name --device cuda || exit; done

versions: $(BIN)/uv
	tests/versions.sh $(BIN)/uv $(VERSIONS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install -q uv

# torch does not require numpy, but warns at import without it.
$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e . numpy
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,libraries,lint]'
	touch $@
