name: GPU gate

# Only events that take write access, so never pull_request. A maintainer approves a fork's commit by
# pushing it to a branch here: see docs/ci.md.
on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gate-gpu-${{ github.ref }}
  cancel-in-progress: ${{ github.ref != 'refs/heads/main' }}

jobs:
  cuda:
    if: contains(vars.PPLREG_BACKENDS, 'cuda')
    runs-on: [self-hosted, cuda]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          backend: cuda
          name: gate-cuda

  metal:
    if: contains(vars.PPLREG_BACKENDS, 'metal')
    runs-on: [self-hosted, metal]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          backend: metal
          name: gate-metal
