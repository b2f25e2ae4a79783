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

# PROGRAM:PACKAGE, from conda-forge.
SERVERS := minio:minio-server redis-server:redis-server
DEPLOY_TOOLS := mc:minio-client weed:seaweedfs docker-compose:docker-compose helm:kubernetes-helm tofu:opentofu \
	prometheus:prometheus
AWS_PROVIDER := terraform-provider-aws=6

.PHONY: peers help demo test lint format servers tools image clean

help:
	@echo "make demo     train a small model on this machine"
	@echo "make test     run the tests, against real MinIO and Redis"
	@echo "make lint     check style, types and the import layers"
	@echo "make format   fix the style"
	@echo "make servers  install minio and redis-server into .tools, unless they are on PATH"
	@echo "make tools    also install what the deployment tests need: about 2 GB"
	@echo "make image    follow the Dockerfile's install steps into .venv/image, without a container engine"
	@echo "make peers    build .peers, in which the benchmarks run beside torchft, GradientMail and Flower"
	@echo "make clean    delete .venv, .tools and .peers"

demo: $(VENV)/.runtime
	@$(BIN)/farflung demo $(ARGS)

test: $(VENV)/.dev servers
	PATH="$$PATH:$(TOOLS)/bin" $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A failure here is not fatal: the tests then name what they skip, and fail if CI is set.
servers tools:
	@PATH="$$PATH:$(TOOLS)/bin"; missing=; \
	for entry in $(if $(filter tools,$@),$(SERVERS) $(DEPLOY_TOOLS),$(SERVERS)); do \
		command -v "$${entry%%:*}" >/dev/null || missing="$$missing $${entry#*:}"; \
	done; \
	if [ $@ = tools ] && [ ! -d "$(TOOLS)/plugins" ]; then missing="$$missing $(AWS_PROVIDER)"; fi; \
	[ -n "$$missing" ] || exit 0; \
	if [ -d "$(TOOLS)/conda-meta" ]; then verb=install; else verb=create; rm -rf "$(TOOLS)"; fi; \
	for installer in "$$MAMBA_EXE" micromamba mamba "$$CONDA_EXE" conda; do \
		command -v "$$installer" >/dev/null || continue; \
		echo "Installing$$missing into .tools with $$installer" >&2; \
		"$$installer" $$verb --yes --quiet --prefix "$(TOOLS)" --override-channels --channel conda-forge \
			$$missing >&2 && exit 0; \
	done; \
	echo "WARNING: neither micromamba nor conda could install$$missing." >&2; \
	echo "WARNING: the tests that need them will be skipped." >&2

# With IMAGE_ROOT=.venv/image, the compose test runs the services from this copy and not from the checkout.
image: $(VENV)/.created
	rm -rf $(VENV)/image
	$(BIN)/python tests/deploy/image.py $(VENV)/image

# GradientMail needs Python 3.12. One environment holds every system, so that all run on the same PyTorch.
peers:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.peers" --override-channels --channel conda-forge \
		python=3.12 pytorch-cpu=2.13 pip
	.peers/bin/python -m pip install --quiet --editable . psutil \
		torchft==0.2.0 opentelemetry-sdk==1.39.1 'gradientmail[s3,zstd]==0.0.2' flwr==1.42.0

clean:
	rm -rf .peers $(VENV) "$(TOOLS)"

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Farflung needs Python 3.11 or later; install it, or pass PYTHON=..." >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) >&2
	@touch $@

$(VENV)/.runtime: pyproject.toml pipeline/farflung/numerics/kernels.c $(VENV)/.created
	@echo "Installing Farflung and PyTorch into $(VENV); the first time takes a few minutes" >&2
	@$(if $(TORCH),$(INSTALL) $(foreach word,$(TORCH),'$(word)') >&2)
	@$(INSTALL) --editable . >&2
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	@echo "Installing the test tools into $(VENV)" >&2
	@$(INSTALL) --editable '.[dev]' >&2
	@touch $@
