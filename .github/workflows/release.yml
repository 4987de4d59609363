name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Windows gets the pure wheel, as the kernels do not run there.
  wheel:
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    strategy:
      matrix:
        include:
          # The containers have an old C library, so that the wheels run on most systems.
          - os: ubuntu-24.04
            container: quay.io/pypa/manylinux_2_28_x86_64
            python: /opt/python/cp311-cp311/bin/python
            platform: linux_x86_64
          - os: ubuntu-24.04-arm
            container: quay.io/pypa/manylinux_2_28_aarch64
            python: /opt/python/cp311-cp311/bin/python
            platform: linux_aarch64
          - os: macos-15
            python: python3
            platform: macosx_12_0_arm64
    env:
      MACOSX_DEPLOYMENT_TARGET: "12.0"
    steps:
      - uses: actions/checkout@v4
      # The C files are compiled against llama.cpp's headers.
      - run: ${{ matrix.python }} run install-backend --backend cpu
      - run: .venv/bin/pip install --constraint requirements.lock build wheel
      - run: .venv/bin/python vendor/build_release.py --platform ${{ matrix.platform }}
      - if: runner.os == 'Linux'
        run: auditwheel repair --wheel-dir dist dist/*-linux_*.whl && rm dist/*-linux_*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: artifacts
      # Each platform has made the same pure wheel and source package.
      - run: mkdir dist && find artifacts -type f -exec cp {} dist \;
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
