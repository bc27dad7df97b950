PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# `cluster` and `traffic` also need root.
SUITES ?= layer shapes wrn vit heads data save

.PHONY: install demo test test-slow test-gpu lint benchmark

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

demo: install
	$(BIN)/pmoe train demo parallel.expert_ranks=2 --ranks 2
	$(BIN)/pmoe report runs/demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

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
	$(BIN)/mypy pmoe benchmarks
	$(BIN)/lint-imports
