PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without cached bytecode, every worker that the tests start would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/dehusk demo --out demo-report

# Two workers that train at once would otherwise spin on each other's cores.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# uv unpacks PyTorch several times faster than pip.
# The TabNet peer is only compared with, and would bring old versions of everything else.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[tabnet,cluster,skops,dev]'
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps pytorch-tabnet==4.1.0
	touch $@
