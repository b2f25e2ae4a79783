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
# For `make gpu`: a Python that already has PyTorch. Nothing is then installed.
GPU_PYTHON ?=
# For `make gpu-packages`: the version of that Python.
GPU_PYTHON_VERSION ?= 3.12

# Whether to look for a CPU build of PyTorch, since pip's build for Linux brings several GB of CUDA libraries.
CPU_ONLY := $(if $(TORCH),,$(shell [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && echo yes))

VENV := .venv
BIN := $(VENV)/bin
TOOLS := $(CURDIR)/.tools
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet

# PROGRAM:PACKAGE, from conda-forge.
SERVERS := minio:minio-server redis-server:redis-server
DEPLOY_TOOLS := mc:minio-client weed:seaweedfs docker-compose:docker-compose helm:kubernetes-helm tofu:opentofu \
	prometheus:prometheus
AWS_PROVIDER := terraform-provider-aws=6

.PHONY: gpu gpu-packages peers help demo check test lint format servers tools skypilot image oldest clean

help:
	@echo "make demo     train a small model on this machine"
	@echo "make check    lint, and run the quick tests that need no server"
	@echo "make test     run all the tests, against real MinIO and Redis"
	@echo "make lint     check style, types and the import layers"
	@echo "make format   fix the style"
	@echo "make servers  install minio and redis-server into .tools, unless they are on PATH"
	@echo "make tools    also install what the deployment tests need: about 2 GB"
	@echo "make skypilot install SkyPilot into .venv/skypilot, so that the tests can use its parsers"
	@echo "make oldest   run the quick tests with the oldest release of each dependency that is allowed"
	@echo "make image    follow the Dockerfile's install steps into .venv/image, without a container engine"
	@echo "make peers    build .peers, in which the benchmarks run beside torchft, GradientMail and Flower"
	@echo "make gpu      run the CUDA tests and benchmarks on one card, within 9 minutes"
	@echo "make gpu-packages  put what that needs into .gpu-packages, for a machine that cannot install anything"
	@echo "make clean    delete .venv, .tools, .peers and .gpu-packages"

demo: $(VENV)/.runtime
	@$(BIN)/farflung demo $(ARGS)

check: lint
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m "not server and not slow" $(ARGS)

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

# Apart from the rest, since it holds several of our dependencies back.
skypilot: $(VENV)/.created
	$(BIN)/python -m venv $(VENV)/skypilot
	$(VENV)/skypilot/bin/python -m pip install --disable-pip-version-check --quiet skypilot==0.14.1

oldest:
	infra/test-oldest.sh $(CURDIR)/$(VENV)/oldest $(ARGS)

# GradientMail needs Python 3.12. One environment holds every system, so that all run on the same PyTorch.
peers:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.peers" --override-channels --channel conda-forge \
		python=3.12 pytorch-cpu=2.13 pip
	.peers/bin/python -m pip install --quiet --editable . psutil \
		torchft==0.2.0 opentelemetry-sdk==1.39.1 'gradientmail[s3,zstd]==0.0.2' flwr==1.42.0

gpu: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	PYTHONPATH="$(CURDIR)/pipeline:$(CURDIR)/services$(if $(GPU_PYTHON),:$(CURDIR)/.gpu-packages)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

# Installing into .venv also compiles the kernels, which then travel with the checkout.
gpu-packages: $(VENV)/.runtime
	rm -rf .gpu-packages
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| grep -Ev '^(torch|numpy)\b' \
		| $(INSTALL) --target .gpu-packages --python-version $(GPU_PYTHON_VERSION) --only-binary :all: --no-compile \
			--requirement /dev/stdin hypothesis psutil pytest pytest-timeout

clean:
	rm -rf .peers .gpu-packages $(VENV) "$(TOOLS)"

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Farflung needs Python 3.11 or later; install it, or pass PYTHON=..." >&2; exit 1; }
	@$(if $(CPU_ONLY),sh infra/cpu-venv.sh "$(PYTHON)" "$(CURDIR)/$(VENV)",$(PYTHON) -m venv $(VENV)) >&2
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
