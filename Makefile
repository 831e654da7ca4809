PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBRARIES := .venv-libraries
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-process-wide test-ray test-weights test-libraries lint bench docs
.PHONY: test-worker test-dashboard test-devices test-missing-names test-gpu bench-gpu

demo: $(VENV)/service.installed
	$(BIN)/shapebuckets demo
	$(BIN)/python -m shapebuckets --watch examples/unmodified/search.py
	$(BIN)/python -m shapebuckets --no-cache --report examples/unmodified/search.py

test: $(VENV)/test.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --ignore=tests/service

test-worker: $(VENV)/test.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not ray" tests/service

test-dashboard: $(VENV)/test.installed
	$(BIN)/pytest -m "not ray" tests/observe/dashboard

# The worker and the dashboard on a local cluster.
test-ray: $(VENV)/test.installed
	$(BIN)/pytest -m ray tests/service tests/observe/dashboard

# deploy/, and small and real checkpoints against transformers and sentence-transformers.
test-weights: $(VENV)/test.installed $(VENV)/reference.installed
	$(BIN)/pytest tests/weights

# Every masking case under the process-wide mode, jitted and eager, and as a hot size.
test-process-wide: $(VENV)/test.installed
	$(BIN)/pytest tests/front/mode/slow tests/engine/slow

# The library on a JAX that lacks one of its private names, for each name.
test-missing-names: $(VENV)/test.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/jax/slow

# All that docs/libraries.md lists, and some of Optax's and SciPy's own tests under the process-wide mode.
test-libraries: $(LIBRARIES)/installed
	$(LIBRARIES)/bin/pytest --numprocesses auto --maxprocesses 4 tests/libraries

# Meshes of four CPU devices, and two processes.
test-devices: $(VENV)/test.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		tests/engine/devices tests/front/mode/devices

# Every rule, donation and the process-wide mode on a GPU. This and bench-gpu first need
#   make .venv/test.installed && .venv/bin/pip install -c constraints.txt "jax[cuda13]"
# With ON_CPU=1 they take the accelerator's path on a CPU instead.
test-gpu: $(VENV)/test.installed
	$(if $(ON_CPU),,$(BIN)/python -c "import jax; jax.devices('gpu')")
	XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(BIN)/pytest -p no:benchmark $(if $(ON_CPU),,--numprocesses auto --maxprocesses 4) tests/gpu

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy shapebuckets service pytest_shapebuckets

bench: $(VENV)/bench.installed $(VENV)/reference.installed $(LIBRARIES)/installed
	$(BIN)/python -m benchmarks $(ONLY)

# Speed on a GPU, against exact shapes.
bench-gpu: $(VENV)/test.installed
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks.gpu $(if $(ON_CPU),--on-cpu)

docs: $(VENV)/service.installed
	$(BIN)/python docs/write_supported.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/service.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[service]"
	touch $@

$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[ray]" --group $*
	touch $@

# Apart from the rest, since these tests need transformers 4, and the checkpoints' need 5.
$(LIBRARIES)/installed: pyproject.toml $(wildcard tests/libraries/*.txt)
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet --no-compile --editable ".[service]" \
		--requirement tests/libraries/requirements.txt --constraint tests/libraries/constraints.txt
	touch $@
