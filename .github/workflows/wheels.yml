name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: pipx run cibuildwheel --archs native
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ runner.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
