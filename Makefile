# The interpreter that .venv is made from. If its torch drives an accelerator, .venv uses that torch.
BASE_PYTHON ?= python3
# Test processes.
JOBS ?= 2
# With EXHAUSTIVE=1, every target also runs the cases that CI has no time for.
EXHAUSTIVE ?=

PYTHON := .venv/bin/python
PYTEST := $(PYTHON) -m pytest -n $(JOBS) $(if $(EXHAUSTIVE),--exhaustive)
VENV := .venv/.ready
OVERLAY := .envs/transformers-5.17/.ready

.DEFAULT_GOAL := quick
.PHONY: setup environments build demo interface lint types pytest quick test

# An included file adds a part to `make test` by appending its target to EXTRA_TESTS. If its tests cannot run in
# .venv, it also appends an --ignore option to PYTEST_ARGS. What it installs is a prerequisite of `environments`.
EXTRA_TESTS :=
PYTEST_ARGS :=
-include $(sort $(wildcard tests/*/targets.mk))

$(VENV): pyproject.toml scripts/environment.py
	$(BASE_PYTHON) scripts/environment.py venv
	@touch $@

$(OVERLAY): scripts/environment.py | $(VENV)
	$(PYTHON) scripts/environment.py overlay
	@touch $@

setup: $(VENV) $(OVERLAY)

# All that `make test` installs as it goes. With --jobs, this installs it side by side.
environments: setup

build: $(VENV)
	$(PYTHON) scripts/build.py

demo: build
	$(PYTHON) examples/demo.py $(if $(MODEL),--model "$(MODEL)")

interface: $(VENV)
	PYTHONPATH=torch-ext $(PYTHON) -m tests.interface

lint: $(VENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .

types: $(VENV)
	$(PYTHON) -m mypy

pytest: setup
	$(PYTEST) $(PYTEST_ARGS)

quick: setup lint
	$(PYTEST) $(PYTEST_ARGS) -m "not slow"

test: setup lint types pytest $(EXTRA_TESTS)
