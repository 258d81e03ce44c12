name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # scripts/newcomer installs from this clone.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --profile default && rustup default 1.95.0
      - run: sudo apt-get update && sudo apt-get install -y libclang-dev
      - run: .ci/run

  deep:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          # scripts/upgrade builds the last release.
          fetch-depth: 0
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - run: cargo test --locked -p loom-tests --test generated
      - run: scripts/mutants
      - run: scripts/upgrade
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install -y libclang-dev
      - run: scripts/sanitize 5
      - run: scripts/newcomer programs && scripts/newcomer adapters
      - run: >
          for major in 15 16 17; do PG_BINDIR=$(scripts/tool postgresql=$major)/bin
          bash -ec 'source scripts/prerequisites;
          cargo test --locked -p syncrep-relay -p pg-syncrep-lab -p syncrepctl -- --test-threads 4' || exit; done
      - run: scripts/doc-steps --benchmarks
