# constraints.txt pins the tested versions. For another Python: make PYTHON=python3.13 VENV=.venv313 test
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PEERS := $(VENV)/.peers
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
# With 'not browser', the slow tests run beside the others, and share their fits and programs.
MARKS ?= not browser and not slow

.PHONY: report lab test test-slow test-arm test-lab test-wheel test-wheel-newest bench lint notebooks refit targets

report: $(READY)
	$(BIN)/kernelbook report --out reports

lab: $(READY)
	$(BIN)/kernelbook lab notebooks

# The tests' processes and the notebooks' kernels share what XLA compiles. A size limit makes JAX lock the folder.
test test-slow: export JAX_COMPILATION_CACHE_DIR = $(CURDIR)/.pytest_cache/xla
test test-slow: export JAX_COMPILATION_CACHE_MAX_SIZE = 500000000
test test-slow: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0.2

# It first builds ggml, the oracle of the ops, which needs a C++ compiler.
# Most of its time is compiling and fitting. tests/conftest.py says how the tests share both.
test: $(PEERS)
	$(PYTEST) -m '$(MARKS)'
	$(BIN)/pytest --nbval --nbval-current-env --numprocesses 2 --dist loadscope notebooks

# Released notebooks, whole notebooks away from their defaults, and the CPU kernels for other instruction sets.
test-slow: $(PEERS)
	$(PYTEST) -m slow

# Drives JupyterLab, and opens a report. Needs Chromium on the PATH, or in CHROMIUM.
test-lab: $(READY)
	$(BIN)/pytest -m browser

# Installs a wheel with no pins, and runs reports from an empty folder.
# SOURCE=git+file://$PWD installs that instead, PYTHON picks the interpreter, and NOTEBOOKS= runs all.
test-wheel:
	PYTHON=$(PYTHON) tools/check_wheel.sh

# Python 3.11 stops at an older JAX than later ones get. Needs micromamba, or an interpreter in NEWEST.
# The block formats all meet JAX in the same way and are slow to compile, so only some of them run there.
test-wheel-newest: export PYTEST_ADDOPTS = -k 'not (q4_1 or q5_ or q2_k or q3_k or q6_k or iq4_)'
test-wheel-newest:
	PYTHON=$(or $(NEWEST),newest) NOTEBOOKS=03 TESTS='tests/ops tests/bench' tools/check_wheel.sh

# Also counts the sdot and smmla in the inner loops. Needs qemu-user and micromamba, takes ten minutes, and is not in CI.
test-arm: $(READY)
	PYTHON=$(BIN)/python tools/check_arm.sh

bench: $(PEERS)
	mkdir -p reports
	$(BIN)/kernelbook bench --plot reports/bench.png

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Store new outputs in the notebooks, for nbval to compare with.
notebooks: $(READY)
	$(BIN)/python tools/execute_notebooks.py

# Takes three minutes. A test fails while the stored fits differ from what this gives.
refit: $(READY)
	for stage in devices backends scores; do $(BIN)/python tools/refit.py $$stage || exit; done

# The times in docs/ops.md other than the benchmark's. GGUF=FILE gives it real weights.
targets: $(READY)
	$(BIN)/python tools/targets.py $(GGUF)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kernelbook needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# ggml is built for this CPU, so it must come neither from a wheel nor from pip's cache.
$(PEERS): $(READY)
	CMAKE_ARGS="-DGGML_NATIVE=ON -DGGML_LLAMAFILE=ON" $(BIN)/python -m pip install --quiet --no-cache-dir \
		--no-binary ggml-python --constraint constraints.txt --editable '.[bench]'
	touch $@
