PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
DATA ?=
SLOW ?=
SMOKE ?=

.PHONY: install demo test lint bench docs

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/shardwell train $(if $(DATA),--data "$(DATA)")

test: install
	$(BIN)/pytest --numprocesses=3 $(if $(SLOW),--slow) $(if $(SMOKE),--smoke)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/pip install --quiet --editable '.[docs]'
	$(BIN)/sphinx-build --fail-on-warning --conf-dir docs/site . build/site

bench: install
	$(BIN)/shardwell bench
