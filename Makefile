PYTHON ?= python3
BACKEND ?= qemu
BIN := .venv/bin
PYTEST := scripts/offline $(BIN)/python -m pytest
OLDEST_GYMNASIUM := .venv/gymnasium-1.2.2
MINIO := .venv/minio/bin/minio
FIRST_HALF := tests/cli tests/images tests/network tests/tasks
DEBIAN := .venv/debian.tar

.PHONY: demo test test-firecracker lint lock install test-tools first-half second-half

demo: install
	$(BIN)/agentenv-gym demo

test: lint test-tools $(OLDEST_GYMNASIUM)
	AGENTENV_BACKEND=$(BACKEND) $(BIN)/agentenv-gym setup
	AGENTENV_BACKEND=$(BACKEND) PYTHONPATH=$(abspath $(OLDEST_GYMNASIUM)) $(PYTEST) -m gymnasium
	@$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync first-half second-half

# Most tests keep one core busy, so two halves run side by side, each in its own namespaces.
first-half:
	AGENTENV_BACKEND=$(BACKEND) $(PYTEST) $(FIRST_HALF)

second-half:
	AGENTENV_BACKEND=$(BACKEND) $(PYTEST) $(addprefix --ignore=,$(FIRST_HALF))

test-firecracker: test-tools
	$(BIN)/python -m tests.kvm_host $(PYTEST) -m conformance $(ARGS)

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

test-tools: install $(MINIO) $(DEBIAN)
	@scripts/install-system-packages test

.venv/installed: pyproject.toml requirements.lock
	@echo "Installing Python packages into .venv"
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(OLDEST_GYMNASIUM): | install
	$(BIN)/pip install --quiet --no-deps --target $@ gymnasium==1.2.2

$(MINIO): | install
	$(BIN)/python scripts/install-minio.py .venv/minio

$(DEBIAN): | install
	mmdebstrap --quiet --variant=essential --format=tar --skip=output/dev trixie $@.partial
	mv $@.partial $@
