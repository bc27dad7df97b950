PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# `cluster` and `traffic` also need root.
SUITES ?= layer shapes wrn dense vit heads data save predict

.PHONY: install demo test test-slow test-gpu lint benchmark

# Python compiles the few modules that are imported, where pip would take minutes to compile them all.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/pmoe: setup.cfg pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) .

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) '.[test]'
	touch $@

demo: $(BIN)/pmoe
	$(BIN)/pmoe train demo parallel.expert_ranks=2 --ranks 2
	$(BIN)/pmoe report runs/demo

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest -m gpu

benchmark: install
	mkdir -p runs/benchmarks
	for suite in $(SUITES); do $(BIN)/python -m benchmarks $$suite --json runs/benchmarks/$$suite.json || exit; done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2 pmoe benchmarks docs/results
	$(BIN)/lint-imports
