PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock

.PHONY: demo test bench lint format schema lock

demo: .venv/local
	@$(BIN)/runwatch demo

test: .venv/dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schema: .venv/dev
	$(BIN)/python scripts/event_schema.py > docs/event.schema.json

lock: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("runwatch needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/local .venv/dev: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing into .venv. This takes a minute or two, once."
	$(INSTALL) --editable '.[$(@F)]'
	@touch $@
