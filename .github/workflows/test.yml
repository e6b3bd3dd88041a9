# GitHub has not run this workflow yet.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Every check. Debian has the packages that Ubuntu lacks: clang-22, and a Chromium that is not a snap.
  checks:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: ./run build
      - run: ./run test

  # These Macs have a virtual GPU with no matrix unit, so its kernels are only compiled, and no timing means anything.
  # Each step runs even if an earlier check has failed, so that one run shows all that is wrong.
  macos:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - id: build
        run: ./run build
      - name: Give every kernel to Apple's compiler
        run: |
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          build/temper doctor --device metal --write-kernels build/kernels
          scripts/compile-metal.sh build/kernels
      - if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: build/temper doctor --device metal
      - if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: ./run test

  # The wheel runs on the macOS that built it, and later ones.
  macos-packages:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: ./run packages
      - uses: actions/upload-artifact@v4
        with:
          name: macos-wheel
          path: build/packages/*.whl
          if-no-files-found: error
      - name: Install the Homebrew formula
        if: ${{ !cancelled() }}
        run: |
          git switch -C main
          brew tap temper/source "$PWD"
          brew install --HEAD temper/source/temper
          brew test temper/source/temper
