PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: report test lint notebooks refit targets

report: $(READY)
	$(BIN)/kernelbook report --out reports

test: $(READY)
	$(BIN)/pytest
	$(BIN)/pytest --nbval --nbval-current-env notebooks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Store new outputs in the notebooks, for nbval to compare with.
notebooks: $(READY)
	$(BIN)/python tools/execute_notebooks.py

refit: $(READY)
	$(BIN)/python tools/refit.py

targets: $(READY)
	$(BIN)/python tools/targets.py

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kernelbook needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
