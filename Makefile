PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-full lint bench gpu-report notebooks packages reference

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

# A Python whose torch sees a GPU is used as it is. Nothing is installed on a machine without one.
gpu-report:
	@if $(PYTHON) -c 'import torch; exit(not torch.cuda.is_available())' 2>/dev/null; then \
		$(PYTHON) -m bench.gpu_report $(ARGS); \
	elif nvidia-smi --list-gpus >/dev/null 2>&1; then \
		$(MAKE) $(VENV)/.dev $(VENV)/.bench && $(BIN)/python -m bench.gpu_report $(ARGS); \
	else \
		echo "gpu-report: neither $(PYTHON) nor nvidia-smi finds a GPU." >&2; exit 2; \
	fi

notebooks: $(VENV)/.dev
	$(BIN)/python -m tools.notebooks $(ARGS)

packages: $(VENV)/.dev
	$(BIN)/python -m tools.packages $(ARGS)

reference: $(VENV)/.dev
	$(BIN)/python -m tools.reference

# One stamp per extra of pyproject.toml.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
