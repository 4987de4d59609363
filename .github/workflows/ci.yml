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
          key: &llama-key llama-ubuntu-24.04-${{ hashFiles('llamasrv/install/*', 'vendor/build_*.py', '.github/workflows/ci.yml') }}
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
    env:
      BASE_REV: ${{ github.event.pull_request.base.sha || github.event.before }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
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
            ~/.cache/llamasrv/converter
            ~/.cache/llamasrv-vendor/*/clients-*
          key: ${{ matrix.stage }}-${{ hashFiles('requirements.lock', 'llamasrv/models/convert/**', 'tests/server/clients/*.txt', 'tests/server/clients/package.json') }}
      - run: bash .ci/run ${{ matrix.stage }}
      - uses: actions/upload-artifact@v4
        if: ${{ matrix.stage == 'gate' && !cancelled() }}
        with:
          name: regression
          path: out/regression

  # As a new user there would: the published wheel of llama.cpp, then the tests of the API and a reply from the default model.
  platform:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    env:
      CMAKE_ARGS: ""
      # The runners have no GPU that works.
      LLAMASRV_N_GPU_LAYERS: "0"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python run install-backend
      - run: python run chat --temp 0 "What is the capital of France?" </dev/null | grep Paris
      - run: python run test tests/api/test_llm.py tests/api/test_batches.py tests/models tests/server/test_chat_completions.py
      - if: runner.os != 'Windows'
        run: python run test tests/kernels
