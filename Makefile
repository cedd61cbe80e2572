PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint check-package benchmark

demo: .venv/installed
	$(BIN)/lightning-swarm demo

test: .venv/installed
	$(BIN)/pytest -n 2

test-gpu: .venv/installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -m gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-package: .venv/installed
	bash .ci/check-package

benchmark: .venv/installed .venv-torchft/installed
	$(BIN)/python -m benchmarks $(SCENARIOS)

.venv/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

# torchft needs an older protobuf than hivemind does.
.venv-torchft/installed: benchmarks/requirements-torchft.txt
	$(PYTHON) -m venv .venv-torchft
	.venv-torchft/bin/pip install --quiet -r $<
	touch $@
