PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-full lint bench

demo: $(VENV)/.demo
	$(BIN)/python -m diffparams $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

test-full: $(VENV)/.dev
	DIFFPARAMS_BACKEND=inductor $(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ARGS)

# One stamp per extra of pyproject.toml.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
