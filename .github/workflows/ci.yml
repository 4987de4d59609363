name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The cached build of llama.cpp must run on whichever processor the next runner has.
  CMAKE_ARGS: -DGGML_NATIVE=OFF

jobs:
  # Compiles llama.cpp once, for all the stages.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        id: llama
        with:
          path: &llama-paths |
            ~/.cache/llamasrv-vendor/*/source
            ~/.cache/llamasrv-vendor/*/wheels
            ~/.cache/llamasrv-vendor/*/build/bin
          key: &llama-key llama-ubuntu-24.04-${{ hashFiles('vendor/pin.toml', 'vendor/build_*.py', '.github/workflows/ci.yml') }}
          lookup-only: true
      - if: steps.llama.outputs.cache-hit != 'true'
        run: bash .ci/run install && python vendor/build_baseline.py

  stage:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, test, slow-server, slow-other, gate]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache/restore@v4
        with:
          path: *llama-paths
          key: *llama-key
      # Downloads, converted models and the clients' environments. Each of the latter has its own key in its name.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/pip
            ~/.cache/huggingface
            ~/.cache/llamasrv/models
            ~/.cache/llamasrv-vendor/*/SmolVLM-*
            ~/.cache/llamasrv-vendor/*/clients-*
          key: ${{ matrix.stage }}-${{ hashFiles('requirements.lock', 'llamasrv/models/convert/**', 'tests/images/smolvlm.py', 'tests/server/clients/*.txt', 'tests/server/clients/package.json') }}
      - run: bash .ci/run ${{ matrix.stage }}
      - uses: actions/upload-artifact@v4
        if: ${{ matrix.stage == 'gate' && !cancelled() }}
        with:
          name: regression
          path: out/regression
