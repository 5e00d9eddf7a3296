PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
DATA ?=
SLOW ?=
SMOKE ?=

.PHONY: install demo test lint bench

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

bench: install
	$(BIN)/shardwell bench
