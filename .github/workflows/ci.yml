name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.versions }} versions
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", versions: latest, run: bash .ci/run }
          - { os: ubuntu-latest, python: "3.12", versions: latest, run: bash .ci/run }
          - { os: ubuntu-latest, python: "3.11", versions: oldest, run: make test-oldest }
          - { os: macos-latest, python: "3.12", versions: latest, run: make test test-launchers }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.run }}
