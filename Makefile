PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo demo-lowest gpu-figures test lint format docs

demo: $(READY)
	$(BIN)/reid-nas run

# The demo, with each dependency at the lowest version that pyproject.toml allows.
demo-lowest:
	$(PYTHON) -m venv $(VENV)-lowest
	sed -n 's/^    "\([a-z0-9-]*\)>=\([0-9.]*\).*/\1~=\2.0/p' pyproject.toml > $(VENV)-lowest/lowest.txt
	$(VENV)-lowest/bin/pip install --constraint $(VENV)-lowest/lowest.txt .
	$(VENV)-lowest/bin/reid-nas --help
	rm -rf $(VENV)-lowest/demo
	$(VENV)-lowest/bin/reid-nas run --out $(VENV)-lowest/demo

gpu-figures: $(READY)
	$(MAKE) --keep-going --file benchmarks/gpu.mk BIN=$(BIN)

test: lint
	$(BIN)/pytest --numprocesses 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY)
	$(BIN)/python -m reid_nas.spec.reference > docs/configuration.md
	$(BIN)/python benchmarks/draw_front.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
