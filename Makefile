# Each target sets up what it needs in .venv. Prerequisites: Python 3.11+, make, a C++17 compiler.
PYTHON ?= python3
LEROBOT_PYTHON ?= python3.12
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*/*.cpp native/*/*.h native/*/*.txt)

# Every loader starts an interpreter, which should not have to compile the package each time.
unexport PYTHONDONTWRITEBYTECODE

# These import a framework when they are collected.
FRAMEWORK_FILES := tests/frameworks $(patsubst %,tests/test_%.py,other_datasets public_names tf_data)
DATA_LOADER_FILES := $(wildcard tests/frameworks/test_data_loader*.py)
PYTEST := $(BIN)/python -m pytest -q
# Many tests wait, so there are more processes than a small machine has cores.
PYTEST_CORE := $(PYTEST) -n 4 --dist worksteal $(FRAMEWORK_FILES:%=--ignore=%) --ignore=tests/interop

.PHONY: test-core test-frameworks test-data-loader test-ray
.PHONY: demo test quick lint docs interop bench soak fuzz wheel installs compilers

demo: .venv/installed-base
	$(BIN)/python examples/quickstart.py

# Each part has its own processes, so that a framework is imported once and slows no other test.
# The part that can use all cores comes last.
test: .venv/installed-dev
	$(MAKE) --no-print-directory --keep-going -j 2 \
		test-frameworks lint docs test-ray test-data-loader test-core

test-core: .venv/installed-dev
	$(PYTEST_CORE) -m "not framework" $(ARGS)

test-frameworks: .venv/installed-dev
	$(PYTEST) -m framework $(addprefix --ignore=,$(DATA_LOADER_FILES) tests/test_ray.py) $(ARGS)

# These fork for each epoch, which takes five times as long with all the frameworks loaded.
test-data-loader: .venv/installed-dev
	$(PYTEST) $(DATA_LOADER_FILES) $(ARGS)

test-ray: .venv/installed-dev
	$(PYTEST) -m framework tests/test_ray.py $(ARGS)

quick: .venv/installed-test
	$(PYTEST_CORE) --quick $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

docs: .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# LeRobot itself reads what we write. It needs Python 3.12 and its own torch, of several GB.
interop: .venv/installed-test .venv-lerobot/installed
	$(PYTEST) tests/interop $(ARGS)

.venv-lerobot/installed:
	$(LEROBOT_PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/python -m pip install --quiet --no-compile "lerobot[dataset]==0.7.1"
	touch $@

# Some peers go into .venv-peers, a folder each, where the tests do not see them.
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.peers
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
	touch $@ .venv/installed-base $(if $(filter dev,$*),.venv/installed-test .venv/installed-docs)
