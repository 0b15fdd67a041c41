name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.4.1", python: "3.10", targets: test-all }
          - { torch: "2.8.0", python: "3.10", targets: test-all }
          - { torch: "2.13.0", python: "3.11", targets: lint test-all test-strict }
          - { torch: "2.16.0", python: "3.11", targets: test-all }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }} TORCH=${{ matrix.torch }}
