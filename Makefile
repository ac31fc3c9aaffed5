PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-quick test-gpu lint benchmark

demo: $(VENV)/.installed
	$(VENV)/bin/python examples/quickstart.py

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal

test-quick: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -m "not slow" -n auto --maxprocesses 8 --dist worksteal

test-gpu: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -m gpu_sample -n auto --maxprocesses 16 --dist worksteal

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

benchmark: $(VENV)/.installed-dev
	$(VENV)/bin/python -m benchmarks

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable '.[dev]'
	touch $@ $(VENV)/.installed
