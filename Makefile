PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BUILD_INPUTS = pyproject.toml setup.py $(shell find csrc -name '*.[ch]' -o -name '*.py')

# Packages are compiled as they are first imported, which is quicker than all of them at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-tools test-oldest lint bench dist clean

# make demo MODEL=path/to/model.onnx
demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py $(if $(MODEL),"$(MODEL)")

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -rfEs -n auto --dist worksteal -m "not ci"

# The tests that are slow, download models, or need micromamba or the programs in .ci/packages.
test-tools: $(VENV)/has-tools
	$(BIN)/python -m pytest -q -rfEs -n auto --dist worksteal -m ci

# `make test` with each dependency at the oldest version that pyproject.toml admits.
test-oldest:
	mkdir -p build
	grep -oE '[a-z_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > build/oldest.txt
	PIP_CONSTRAINT="$(CURDIR)/build/oldest.txt" $(MAKE) test VENV=build/oldest

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# make bench ONLY="speed onnx" FLAMEGRAPH=folder
bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks --write $(if $(FLAMEGRAPH),--flamegraph "$(FLAMEGRAPH)") $(ONLY)

dist: $(VENV)/has-test
	$(BIN)/python -m build

clean:
	rm -rf build dist *.egg-info $(VENV)
	find arena -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Builds the C core in place, and installs one extra.
$(VENV)/has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
