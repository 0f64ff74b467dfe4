PYTHON ?= python3
BIN := .venv/bin
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --non-interactive)
OLDEST := .venv/oldest
OLDEST_RELEASES := torch==2.11.0 triton==3.6.0 torchvision==0.26.0
LOWEST := .venv/lowest
# Each other requirement at its lower bound, and what only those releases need.
LOWEST_RELEASES := $(shell sed -n '/^dependencies/,/^]/s/ *"\([a-z0-9]*\)>=\([0-9.]*\)",/\1==\2/p' pyproject.toml) \
	backcall commonmark decorator ipython_genutils pickleshare

.PHONY: demo test test-slow test-oldest test-lowest lint lab opinfo zoo browser

demo: .venv/has-demo  ## Tune ResNet-18, or without a GPU show and check its kernels.
	$(BIN)/nbtune demo

test: .venv/has-test browser  ## Run the tests. Those that need a GPU skip without one.
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/has-test  ## Run the few tests that `test` leaves out.
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

test-oldest: .venv/has-test $(OLDEST)/installed  ## Run the contract tests on the oldest supported torch, whose Dynamo guards less.
	PYTHONPATH="$(CURDIR)/$(OLDEST)" $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" -k "not ddp_and_fsdp" tests/contract \
		tests/pipelines/test_changing_shapes.py::test_a_stream_of_sizes_is_traced_once_and_then_runs_compiled $(ARGS)

test-lowest: .venv/has-test $(LOWEST)/installed  ## Run the magics, commands and files on the other requirements' lower bounds, as Colab has some.
	PYTHONPATH="$(CURDIR)/$(LOWEST)" $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" -W ignore::DeprecationWarning \
		tests/notebook_ext/test_magic.py tests/notebook_ext/test_explorer.py tests/autotune/profiling/test_profile_magic.py \
		tests/nbtune/cli/test_cli_config.py tests/nbtune/cli/test_cli_run.py tests/compiler/saved/test_format.py $(ARGS)

lint: .venv/has-test .venv/has-lint  ## Check style, types and the direction of imports.
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/has-lab  ## Open the example notebooks.
	$(BIN)/jupyter lab --ip=127.0.0.1 --LabApp.news_url=None --LabApp.extension_manager=readonly \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate notebooks

opinfo: .venv/has-test  ## Run every lowered op on torch's own samples. Slow.
	$(BIN)/python -m tests.opinfo $(ARGS)

zoo: .venv/has-test  ## Compile one small model of each family, and compare it with eager. Slow without many cores.
	$(BIN)/python -m benchmarks.zoo $(ARGS)

browser:  ## Install Chromium for the JupyterLab tests where that takes no password, or else say how.
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
	$(AS_ROOT) sh -c 'apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium' >/dev/null || \
	echo "The JupyterLab tests need Chromium, and skip without it. Install it with: sudo apt-get install chromium"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nbtune needs Python 3.11 or newer: run make with PYTHON=python3.11.")'
	$(PYTHON) -m venv .venv

# These releases shadow the venv's and share its other packages. Torch looks for CUDA's libraries beside itself.
$(OLDEST)/installed: Makefile | $(BIN)/pip
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(OLDEST) $(OLDEST_RELEASES)
	ln -s "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/nvidia" $(OLDEST)/nvidia
	@touch $@

$(LOWEST)/installed: Makefile pyproject.toml | $(BIN)/pip
	rm -rf $(LOWEST)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(LOWEST) $(LOWEST_RELEASES)
	@touch $@

# Installs the project with one extra, and again whenever its requirements change.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
