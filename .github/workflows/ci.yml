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

jobs:
  test:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/packages names Debian's packages.
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - name: Let the packaging tests clone the checkout, which another user owns
        run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
