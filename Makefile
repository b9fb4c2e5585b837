# Each target sets up what it needs in .venv. Pick another torch with, say, `make test TORCH=torch==2.6.0`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES := $(shell find csrc -type f)
FORMATTED_SOURCES := $(NATIVE_SOURCES) $(wildcard tests/native/*)

.PHONY: demo test lint test-python test-native test-quanto benchmarks format

demo: $(VENV)/installed
	$(BIN)/qrepack bench

test: lint test-native test-quanto test-python

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED_SOURCES)

test-python: $(VENV)/installed
	$(BIN)/python -m pytest -q

test-native: $(VENV)/installed

test-quanto: $(VENV)/installed
	$(BIN)/python scripts/quanto_suite.py

benchmarks: $(VENV)/installed
	$(BIN)/python -m benchmarks $(OPTIONS)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED_SOURCES)

$(VENV)/installed: pyproject.toml setup.py CMakeLists.txt $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
