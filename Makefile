PYTHON ?= python3
GPUS ?= 1
BIN := .venv/bin
PL := SWARM_TEST_PACKAGE=pytorch_lightning
INTEGRATION := tests/integration
_GPU_PYTHON := $(or $(GPU_PYTHON),$(BIN)/python)

.PHONY: demo test test-all test-pl test-libraries test-gpu test-oldest lint check-package benchmark

demo: .venv/installed
	$(BIN)/lightning-swarm demo

test: .venv/installed
	$(BIN)/pytest -n 3
	$(PL) $(BIN)/pytest $(INTEGRATION)/strategy/test_packages.py -k "not script"

test-all: .venv/installed
	$(BIN)/pytest -n 3 -m ""

# The tests of the strategy, through `import pytorch_lightning`.
test-pl: .venv/installed
	$(PL) $(BIN)/pytest -n 3 $(addprefix $(INTEGRATION)/,strategy training runtime transport) tests/unit/test_patches.py

test-libraries: .venv-libraries/installed
	.venv-libraries/bin/pytest tests/libraries

# With GPU_PYTHON=python3, this uses that interpreter's packages, and installs nothing.
test-gpu: $(if $(GPU_PYTHON),,.venv/installed)
	$(_GPU_PYTHON) -c "import torch; assert torch.cuda.device_count() >= $(GPUS), 'torch sees too few GPUs'"
	$(_GPU_PYTHON) -m pytest -m gpu -n auto --maxprocesses 8
	$(_GPU_PYTHON) -m benchmarks.gpu

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -n 2 -k "not example"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Makes its own environment with $(PYTHON). CHECK takes the script's options, as in CHECK=--quick.
check-package:
	$(PYTHON) .ci/check_package.py $(CHECK)

benchmark: .venv/installed .venv-torchft/installed
	$(BIN)/python -m benchmarks $(SCENARIOS)

.venv/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

.venv-oldest/installed: requirements-oldest.txt pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet -r $< -e ".[bitsandbytes]" cloudpickle hypothesis pytest-timeout pytest-xdist tensorboard
	touch $@

.venv-libraries/installed: requirements-libraries.txt pyproject.toml
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install --quiet -r $< -e .
	touch $@

# torchft needs an older protobuf than hivemind does.
.venv-torchft/installed: benchmarks/requirements-torchft.txt
	$(PYTHON) -m venv .venv-torchft
	.venv-torchft/bin/pip install --quiet -r $<
	touch $@
