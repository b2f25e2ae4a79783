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
# For `make stacks`: Python 3.12 or later.
STACK_PYTHON ?= python3.12

# Whether to look for a CPU build of PyTorch, since pip's build for Linux brings several GB of CUDA libraries.
CPU_ONLY := $(if $(TORCH),,$(shell [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && echo yes))

VENV := .venv
BIN := $(VENV)/bin
STACKS := $(VENV)/stacks
TOOLS := $(CURDIR)/.tools
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet

# PROGRAM:PACKAGE, from conda-forge.
SERVERS := minio:minio-server redis-server:redis-server
DEPLOY_TOOLS := mc:minio-client weed:seaweedfs docker-compose:docker-compose helm:kubernetes-helm tofu:opentofu \
	prometheus:prometheus npm:nodejs
AWS_PROVIDER := terraform-provider-aws=6

.PHONY: gpu gpu-packages peers help demo check test lint format servers tools skypilot node-tools torchtitan stacks image oldest clean

help:
	@echo "make demo     train a small model on this machine"
	@echo "make check    lint, and run the quick tests that need no server"
	@echo "make test     run all the tests, against real MinIO and Redis"
	@echo "make lint     check style, types and the import layers"
	@echo "make format   fix the style"
	@echo "make servers  install minio and redis-server into .tools, unless they are on PATH"
	@echo "make tools    also install what the deployment tests need: about 2 GB"
	@echo "make skypilot install SkyPilot into .venv/skypilot, so that the tests can use its parsers"
	@echo "make node-tools  install Azure's storage emulator and an accessibility checker into .venv/node"
	@echo "make torchtitan  install torchtitan into .venv/stacks, so that the tests can train with it"
	@echo "make stacks   also install and test torchtitan 0.4, Axolotl and LLaMA-Factory: about 20 GB"
	@echo "make oldest   run the quick tests with the oldest release of each dependency that is allowed"
	@echo "make image    follow the Dockerfile's install steps into .venv/image, without a container engine"
	@echo "make peers    build .peers, in which the benchmarks run beside torchft, GradientMail and Flower"
	@echo "make gpu      run the CUDA tests and benchmarks on one card, within 9 minutes"
	@echo "make gpu-packages  put what that needs into .gpu-packages, for a machine that cannot install anything"
	@echo "make clean    delete .venv, .tools, .python, .peers and .gpu-packages"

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

# Its pins clash with those of the test tools. This environment lies over .venv, and shares its PyTorch.
torchtitan: $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(STACKS)/torchtitan
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(STACKS)/torchtitan/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	$(STACKS)/torchtitan/bin/python -m pip install --disable-pip-version-check --quiet --no-warn-conflicts torchtitan==0.3.0

# Each as its users install it, with a CUDA build of PyTorch.
stacks: torchtitan $(STACKS)/torchtitan-0.4/.done $(STACKS)/axolotl/.done $(STACKS)/llamafactory/.done
	$(BIN)/python -m pytest tests/integrations/auto/test_stacks.py $(ARGS)

$(STACKS)/torchtitan-0.4/.done: PACKAGES = torchtitan==0.4.0 torch==2.16.0 'tokenizers<1'
$(STACKS)/axolotl/.done: PACKAGES = axolotl==0.21.0
$(STACKS)/llamafactory/.done: PACKAGES = llamafactory==0.9.5 torch==2.9.1 torchaudio==2.9.1
$(STACKS)/%/.done: | $(VENV)/.dev
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(STACK_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable . $(PACKAGES)
	@touch $@

node-tools: $(VENV)/.created tools
	PATH="$$PATH:$(TOOLS)/bin" npm install --silent --no-package-lock --prefix $(VENV)/node azurite@3 axe-core@4

oldest:
	infra/test-oldest.sh $(CURDIR)/$(VENV)/oldest $(ARGS)

# GradientMail needs Python 3.12. One environment holds every system, so that all run on the same PyTorch.
peers:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.peers" --override-channels --channel conda-forge \
		python=3.12 pytorch-cpu=2.13 pip
	.peers/bin/python -m pip install --quiet --editable . psutil \
		torchft==0.2.0 opentelemetry-sdk==1.39.1 'gradientmail[s3,zstd]==0.0.2' flwr==1.42.0

# The wheels are unpacked where they are used, since they are less than half as large to carry.
gpu: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	@python='$(or $(GPU_PYTHON),$(BIN)/python)'; packages=$$(mktemp -d); trap 'rm -rf "$$packages"' EXIT; \
	for wheel in $(if $(GPU_PYTHON),$(wildcard .gpu-packages/*.whl)); do \
		"$$python" -m zipfile --extract "$$wheel" "$$packages" || exit; \
	done; \
	PYTHONPATH="$(CURDIR)/pipeline:$(CURDIR)/services:$$packages$${PYTHONPATH:+:$$PYTHONPATH}" "$$python" -m benchmarks.gpu $(ARGS)

# Installing into .venv also compiles the kernels, which then travel with the checkout.
gpu-packages: $(VENV)/.runtime
	rm -rf .gpu-packages
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| grep -Ev '^(torch|numpy)\b' \
		| $(BIN)/python -m pip download --disable-pip-version-check --quiet --dest .gpu-packages --only-binary :all: \
			--python-version $(GPU_PYTHON_VERSION) --requirement /dev/stdin hypothesis pytest pytest-timeout

clean:
	rm -rf .python .peers .gpu-packages $(VENV) "$(TOOLS)"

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
