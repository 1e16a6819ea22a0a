# Each target sets up what it needs in .venv. Prerequisites: Python 3.11+, make, a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*/*.cpp native/*/*.h native/*/*.txt)

# Every loader starts an interpreter, which should not have to compile the package each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test suite lint bench soak fuzz wheel installs compilers

demo: .venv/installed-base
	$(BIN)/python examples/quickstart.py

test: .venv/installed-dev
	$(MAKE) --no-print-directory -j 2 lint suite

suite: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 3 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: .venv/installed-base
	$(MAKE) -C native/records/fuzz
	$(MAKE) -C native/jpeg/fuzz PYTHON=$(CURDIR)/$(BIN)/python

wheel:
	tools/build_wheel.sh $(PYTHON) dist

installs:
	PYTHON=$(PYTHON) tools/check_installs.sh $(ARGS)

compilers:
	PYTHON=$(PYTHON) tools/check_builds.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Compiling all of the large frameworks takes minutes. What is imported gets compiled then.
.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
