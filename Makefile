PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
SOURCES := pyproject.toml setup.py $(wildcard vlmprep/*/*/*.[ch])

.PHONY: demo test test-quick test-faults test-trainers test-package lint bench

demo: $(VENV)/.installed
	$(BIN)/vlmprep prepare demo -o out/demo -m $(MODEL)
	$(BIN)/vlmprep inspect out/demo
	$(BIN)/vlmprep inspect out/demo --html out/demo.html

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'not (slow or trainers or faults or package)'

test-faults: $(VENV)/.installed-dev
	$(BIN)/pytest -m faults

test-trainers: $(VENV)/.installed-dev
	PYTHON=$(BIN)/python bash scripts/install_trainers.sh
	$(BIN)/pytest -m trainers

test-package: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m package

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
