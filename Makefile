PYTHON ?= python3
BACKEND ?= qemu
BIN := .venv/bin
PYTEST := scripts/offline $(BIN)/python -m pytest
TRAINERS := .venv/trainers
AGENTS := .venv/agents
BENCH := .venv/bench
# The benchmark sets today's code beside the first release.
RELEASED := .venv/released
RELEASED_COMMIT := eaec67b
PYTHON_312 := .venv/python3.12/bin/python
UV_INSTALL := $(BIN)/uv pip install --quiet
MINIO := .venv/minio/bin/minio
# With these packages Ray starts more slowly, so only the test of its metrics can import them.
RAY_DEFAULT := .venv/ray-default
DEBIAN := .venv/debian.tar
DEBIAN_WITH_PYTEST := .venv/debian-with-pytest.tar
# Many of the long tier's tests mostly wait, so it has more workers than CI has cores.
WORKERS ?= $(if $(SLOW),3,2)
IN_PARALLEL := --numprocesses=$(WORKERS)
LONG_TIER := $(if $(filter all,$(SLOW)),,-m 'not exhaustive')
TIER := $(if $(SLOW),$(LONG_TIER),-m 'not slow and not exhaustive')

# The libraries' environments are too large to compile whole, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo test test-agents test-integrations test-firecracker lint lock install test-tools

demo: install
	$(BIN)/agentenv-gym demo

test: lint test-tools
	AGENTENV_BACKEND=$(BACKEND) $(BIN)/agentenv-gym setup
	AGENTENV_BACKEND=$(BACKEND) $(PYTEST) $(IN_PARALLEL) $(TIER) $(ARGS)
	$(if $(SLOW),@$(MAKE) --no-print-directory test-agents test-integrations)

test-agents: test-tools $(AGENTS)/installed
	AGENTENV_BACKEND=$(BACKEND) scripts/offline $(AGENTS)/bin/python -m pytest $(IN_PARALLEL) $(LONG_TIER) tests/agents

test-integrations: export AGENTENV_BACKEND = $(BACKEND)
test-integrations: test-tools $(TRAINERS)/installed
	scripts/offline $(TRAINERS)/bin/python -m pytest $(IN_PARALLEL) -m gymnasium tests/env tests/vector
	scripts/offline $(TRAINERS)/bin/python -m pytest $(IN_PARALLEL) $(LONG_TIER) tests/integrations

test-firecracker: test-tools
	$(BIN)/python -m tests.kvm_host $(PYTEST) -m conformance $(ARGS)

bench: export AGENTENV_BACKEND = $(BACKEND)
bench: test-tools $(BENCH)/installed $(RELEASED)/installed
	$(BENCH)/bin/agentenv-gym setup
	$(RELEASED)/bin/agentenv-gym setup
	scripts/offline $(BENCH)/bin/agentenv-gym bench --baseline $(RELEASED)/bin/python \
		--podman-files $(DEBIAN_WITH_PYTEST) --json --plot bench.png $(ARGS) >bench.json

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --generate-hashes \
		--no-annotate --custom-compile-command "make lock" --quiet -o requirements.lock

install:
	@scripts/install-system-packages
	@$(MAKE) --no-print-directory --silent .venv/installed

test-tools: install $(MINIO) $(RAY_DEFAULT)/installed $(DEBIAN) $(DEBIAN_WITH_PYTEST)
	@scripts/install-system-packages test

# uv is several times quicker than pip, but does not know a mirror that only pip was told of.
.venv/installed: pyproject.toml requirements.lock
	@echo "Installing Python packages into .venv"
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	sed -n '/^uv==/,/[^\\]$$/p' requirements.lock >.venv/uv.lock
	$(BIN)/pip install --quiet --require-hashes -r .venv/uv.lock
	$(UV_INSTALL) --python .venv --compile-bytecode --require-hashes -r requirements.lock \
		|| $(BIN)/pip install --quiet --require-hashes -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# RLlib pins Gymnasium, and the demo should not wait for PyTorch, so they have their own environment.
# pip installs PyTorch, so that its configuration can choose a build. uv is quicker for the rest.
$(TRAINERS)/installed: pyproject.toml tests/integrations/constraints.txt | install
	$(PYTHON) -m venv --without-pip $(TRAINERS)
	$(BIN)/pip --python $(TRAINERS)/bin/python install --quiet --no-compile --no-deps \
		--constraint tests/integrations/constraints.txt torch
	$(UV_INSTALL) --python $(TRAINERS) --constraint tests/integrations/constraints.txt \
		--editable '.[rllib,trl,sb3,torchrl,notebooks,bench]' aiohttp hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# Harbor needs Python 3.12, so the agent frameworks have their own environment too.
$(AGENTS)/installed: pyproject.toml tests/agents/constraints.txt | $(PYTHON_312)
	$(PYTHON_312) -m venv --without-pip $(AGENTS)
	$(UV_INSTALL) --python $(AGENTS) --constraint tests/agents/constraints.txt \
		--editable '.[harbor,inspect,mini-swe-agent,swe]' hypothesis pytest pytest-timeout pytest-xdist
	touch $@

$(BENCH)/installed: pyproject.toml | install
	$(PYTHON) -m venv --without-pip $(BENCH)
	$(UV_INSTALL) --python $(BENCH) --compile-bytecode --editable '.[bench]'
	touch $@

$(RELEASED)/installed: | install
	$(PYTHON) -m venv --without-pip $(RELEASED)
	git archive --prefix=source/ $(RELEASED_COMMIT) | tar -xC $(RELEASED)
	$(UV_INSTALL) --python $(RELEASED) --compile-bytecode -r $(RELEASED)/source/requirements.lock
	$(UV_INSTALL) --python $(RELEASED) --compile-bytecode --no-deps $(RELEASED)/source
	touch $@

$(RAY_DEFAULT)/installed: requirements.lock | install
	rm -rf $(RAY_DEFAULT)
	$(UV_INSTALL) --python .venv --target $(RAY_DEFAULT) --constraint requirements.lock 'ray[default]'
	touch $@

$(PYTHON_312): | install
	$(BIN)/python scripts/install-from-conda-forge.py .venv/python3.12 'python 3.12.*'

$(MINIO): | install
	$(BIN)/python scripts/install-from-conda-forge.py .venv/minio minio-server

$(DEBIAN_WITH_PYTEST): PACKAGES = --include=git,patch,python3-pytest
$(DEBIAN) $(DEBIAN_WITH_PYTEST): | install
	mmdebstrap --quiet --variant=essential --format=tar --skip=output/dev $(PACKAGES) trixie $@.partial
	mv $@.partial $@
