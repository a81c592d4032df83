name: Tests

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --quiet nox platformdirs
      - run: nox -s lint

  tests:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          python: ${{ matrix.python }}
      - name: Install actionlint, which the tests run
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - name: Install a software Vulkan driver, for real offload
        run: sudo apt-get update -qq && sudo apt-get install -y -qq mesa-vulkan-drivers
      - name: Install a second llama.cpp, with its llama-perplexity
        id: foreign
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: llama.cpp-9222
          create-args: llama.cpp=9222
          init-shell: none
      - run: nox -s tests -- -m 'not real_models' --junitxml reports/tests.xml
        env:
          PPLREG_TEST_ENGINES: ${{ steps.foreign.outputs.environment-path }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: tests-${{ matrix.python }}
          path: reports/
          overwrite: true
