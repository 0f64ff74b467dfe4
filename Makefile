PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint lab opinfo

demo: .venv/has-demo  ## Tune ResNet-18, or without a GPU show and check its kernels.
	$(BIN)/nbtune demo

test: .venv/has-test  ## Run the tests. Those that need a GPU skip without one.
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/has-test .venv/has-lint  ## Check style, types and the direction of imports.
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/has-lab  ## Open the example notebooks.
	$(BIN)/jupyter lab notebooks

opinfo: .venv/has-test  ## Run every lowered op on torch's own samples. Slow.
	$(BIN)/python -m tests.opinfo $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nbtune needs Python 3.11 or newer: run make with PYTHON=python3.11.")'
	$(PYTHON) -m venv .venv

# Installs the project with one extra, and again whenever its requirements change.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
