PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
KERNEL := pipeline/kernel
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard $(KERNEL)/*.[ch])

.PHONY: demo test stress lint bench wheel kernel bounds

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# Many tests start a Python, which would otherwise compile all that it imports each time.
test stress: export PYTHONDONTWRITEBYTECODE :=
test: $(VENV)/.dev
	$(PYTEST) -m 'not stress' $(ARGS)

stress: $(VENV)/.dev
	$(PYTEST) -m stress $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

kernel: $(VENV)/.dev
	VENV=$(VENV) bash .ci/check-kernel

wheel:
	PYTHON=$(PYTHON) bash .ci/check-wheel

bounds:
	PYTHON=$(PYTHON) bash .ci/check-bounds $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@
