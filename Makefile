# Needs Python 3.11 or later. Everything else is installed into .venv and .tools in this checkout.

# The interpreter that .venv is made from.
PYTHON ?= $(shell for name in python3 python python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
# What pip is asked for first, to choose a PyTorch build: make demo TORCH=torch==2.13.0
TORCH ?=
# Flags for the demo or for pytest: make demo ARGS="--learners 4"
ARGS ?=
# Test processes that run side by side.
WORKERS ?= 2

VENV := .venv
BIN := $(VENV)/bin
TOOLS := $(CURDIR)/.tools
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet

.PHONY: help demo test lint format servers clean

help:
	@echo "make demo     train a small model on this machine"
	@echo "make test     run the tests, against real MinIO and Redis"
	@echo "make lint     check style, types and the import layers"
	@echo "make format   fix the style"
	@echo "make servers  install minio and redis-server into .tools, unless they are on PATH"
	@echo "make clean    delete .venv and .tools"

demo: $(VENV)/.runtime
	@$(BIN)/farflung demo $(ARGS)

test: $(VENV)/.dev servers
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A failure here is not fatal: the tests then name what they skip, and fail if CI is set.
servers:
	@PATH="$$PATH:$(TOOLS)/bin"; \
	if command -v minio >/dev/null && command -v redis-server >/dev/null; then exit 0; fi; \
	for installer in "$$MAMBA_EXE" micromamba mamba "$$CONDA_EXE" conda; do \
		command -v "$$installer" >/dev/null || continue; \
		echo "Installing minio and redis-server into .tools with $$installer" >&2; \
		rm -rf "$(TOOLS)"; \
		"$$installer" create --yes --quiet --prefix "$(TOOLS)" --override-channels --channel conda-forge \
			minio-server redis-server >&2 && exit 0; \
	done; \
	echo "WARNING: minio or redis-server is missing, and neither micromamba nor conda could install it." >&2; \
	echo "WARNING: the tests that need it will be skipped." >&2

clean:
	rm -rf $(VENV) "$(TOOLS)"

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Farflung needs Python 3.11 or later; install it, or pass PYTHON=..." >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) >&2
	@touch $@

$(VENV)/.runtime: pyproject.toml $(VENV)/.created
	@echo "Installing Farflung and PyTorch into $(VENV); the first time takes a few minutes" >&2
	@$(if $(TORCH),$(INSTALL) $(foreach word,$(TORCH),'$(word)') >&2)
	@$(INSTALL) --editable . >&2
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	@echo "Installing the test tools into $(VENV)" >&2
	@$(INSTALL) --editable '.[dev]' >&2
	@touch $@
