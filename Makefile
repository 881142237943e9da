PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: run demo demo-lowest gpu-figures gpu-figures-long test lint format docs

run: $(READY)
	$(BIN)/reid-nas run --data "$(DATA)"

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

# With the Python at hand and no network. The command line can set these, and the environment cannot.
DATA = $(error Give DATA=, the folder of Market-1501)
WEIGHTS = weights
OUT = runs/gpu-figures
MINUTES = 25
PIECES =
SETTINGS =
GPU_FIGURES = $(PYTHON) -m benchmarks.gpu $(SETTINGS) --data "$(DATA)" --weights "$(WEIGHTS)" --out "$(OUT)" \
	--minutes $(MINUTES) --pieces $(PIECES)

gpu-figures:
	$(GPU_FIGURES)

gpu-figures-long: MINUTES = 240
gpu-figures-long:
	$(GPU_FIGURES) --long

# A file's tests stay in one process, so that its fixtures are made once.
test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY)
	$(BIN)/python -m reid_nas.config_files > docs/configuration.md
	$(BIN)/python benchmarks/draw_front.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
