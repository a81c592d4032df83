name: CPU gate

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gate-cpu-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          backend: cpu
          name: gate-cpu
          # Every branch can read main's entry; gigabytes saved for each pull request would evict it.
          save-models: ${{ github.ref == 'refs/heads/main' }}
