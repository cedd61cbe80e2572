name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      matrix:
        command: [bash .ci/run, make test-all, make test-pl, make test-libraries, make test-oldest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y iproute2 nftables
      # As root, or the tests in network namespaces would be skipped.
      - run: sudo --preserve-env env "PATH=$PATH" ${{ matrix.command }}

  # Every Python that pyproject.toml lists.
  package:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo --preserve-env env "PATH=$PATH" make check-package

  # These run where the repository variable GPU_RUNNERS is "true", and never for a pull request,
  # whose code would otherwise reach the self-hosted machines.
  single-gpu:
    if: vars.GPU_RUNNERS == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 40
    env:
      CUDA_VISIBLE_DEVICES: "0"
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu

  multi-gpu:
    if: vars.GPU_RUNNERS == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, multi-gpu]
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu GPUS=2
