PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
EFFORT ?= 3
KERNEL := vlmprep/encoding/tokens/_bpe
SANITIZED := build/sanitized
SOURCES := pyproject.toml setup.py $(wildcard vlmprep/*/*/*.[ch])

.PHONY: demo test test-quick test-faults test-trainers test-package test-sanitizers lint bench

demo: $(VENV)/.installed
	$(BIN)/vlmprep prepare demo -o out/demo -m $(MODEL)
	$(BIN)/vlmprep inspect out/demo
	$(BIN)/vlmprep inspect out/demo --html out/demo.html

# On two cores, a third process works while another waits for a server.
test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 3 --dist loadfile

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'not (slow or trainers or faults or package or sanitizers)'

test-faults: $(VENV)/.installed-dev
	$(BIN)/pytest -m faults

test-trainers: $(VENV)/.installed-dev
	PYTHON=$(BIN)/python bash scripts/install_trainers.sh
	$(BIN)/pytest -m trainers

test-package: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m package

# A copy of the package gets the instrumented kernel. Python itself is not instrumented, so it must load ASan first
# (with the C++ library, whose exceptions ASan intercepts) and leave its allocations to malloc. It never frees them all.
test-sanitizers: $(VENV)/.installed-dev
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r vlmprep $(SANITIZED)
	$(CC) -shared -fPIC -O1 -g -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(KERNEL).c -o $(SANITIZED)/$(KERNEL).abi3.so
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 PYTHONMALLOC=malloc KERNEL_TEST_EFFORT=$(EFFORT) \
		$(BIN)/pytest -o pythonpath='$(SANITIZED) .' -m '' -x --capture=sys \
		tests/encoding/test_kernel.py tests/encoding/test_real_vocabularies.py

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
