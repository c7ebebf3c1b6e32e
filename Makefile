PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed

# `mlflow run --env-manager local` takes the first python on the PATH.
export PATH := $(BIN):$(PATH)

.PHONY: run test lint docs

run: $(INSTALLED)
	"$(BIN)/mlflow" run . -e train_hdltex --env-manager local
	@echo "Those commands need the environment: source $(VENV)/bin/activate"

test: $(INSTALLED)
	"$(BIN)/python" -m pytest --numprocesses 2 --dist loadgroup

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: $(INSTALLED)
	"$(BIN)/python" -m docs.generate_reference

$(INSTALLED): pyproject.toml .python-version
	@command -v $(PYTHON) >/dev/null || { echo "hdlflow needs $(PYTHON) on the PATH, or make PYTHON=/path/to/it. TensorFlow has no build for a later Python." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@echo "Installing about 3 GB of packages into $(VENV), once"
	"$(BIN)/python" -m pip install --quiet --editable '.[dev]'
	@touch $@
