PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
OTHER_TORCHES ?= 2.11.0 2.12.1 2.14.1
DRAWS ?= 5000
BIN := $(VENV)/bin
# What leans most on torch's private parts. It needs no extra of pyproject.toml.
CORE := tests/torch_api tests/accel tests/test_inductor.py tests/test_problems.py \
	tests/compile/test_cache.py tests/clients/test_grads.py tests/loops/test_step_grads.py \
	tests/taps/test_taps.py tests/verbs/test_maml.py tests/verbs/test_method_grid.py \
	tests/closed/test_backward.py
# Of the slow ones, those that pin torch, and those that run each verb in native code.
CORE_CHOICE := not slow or torch_api or test_inductor
VERBS := tests/test_inductor.py tests/test_problems.py tests/clients tests/loops/test_step_grads.py

.PHONY: demo test test-slow test-draws test-full test-plain test-torches lint bench gpu-report gpu-bundle notebooks docs packages reference

demo: $(VENV)/.demo
	$(BIN)/python -m diffparams $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

test-draws: $(VENV)/.dev
	DRAWS=$(DRAWS) $(BIN)/python -m pytest -q tests/draws $(ARGS)

test-full: $(VENV)/.dev
	DIFFPARAMS_BACKEND=inductor $(BIN)/python -m pytest -q -n 2 $(ARGS)

# The verbs, with the accelerators off.
test-plain: $(VENV)/.dev
	DIFFPARAMS_ACCELERATORS=0 $(BIN)/python -m pytest -q -n 2 $(VERBS) $(ARGS)

# Each torch takes gigabytes, so one environment exists at a time.
test-torches:
	set -e; other=$$(mktemp -d); trap 'rm -rf "$$other"' EXIT; for version in $(OTHER_TORCHES); do \
		$(PYTHON) -m venv --clear "$$other"; \
		"$$other/bin/python" -m pip install --quiet --no-compile "torch==$$version" \
			optree numpy tqdm hypothesis pytest pytest-xdist; \
		"$$other/bin/python" -m pytest -q -n 2 --dist worksteal $(CORE) -k "$(CORE_CHOICE)" $(ARGS); \
	done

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

gpu-bundle:
	$(PYTHON) -m bench.gpu_bundle $(ARGS)

notebooks: $(VENV)/.dev
	$(BIN)/python -m tools.notebooks $(ARGS)

docs: $(VENV)/.dev
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md docs notebooks examples build/pages
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "To read it, with search: $(PYTHON) -m http.server --bind 127.0.0.1 -d build/site"

packages: $(VENV)/.dev
	$(BIN)/python -m tools.packages $(ARGS)

reference: $(VENV)/.dev
	$(BIN)/python -m tools.reference

# One stamp per extra of pyproject.toml.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
