# This workflow passes actionlint, but it has not yet run on GitHub.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # .ci/run installs Debian packages, so it needs Debian and root.
    container:
      image: python:3.11-bookworm
      # Ray keeps its object store in /dev/shm. The tests that kill processes need an init to reap them.
      options: --shm-size 2g --init
    env:
      # Set this repository variable to PyTorch's CPU index to skip several GB of CUDA libraries.
      TORCH_INDEX: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: .ci/run
