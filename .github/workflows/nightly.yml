name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly-${{ github.ref }}

jobs:
  full:
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.PPLREG_BACKENDS || '["cpu"]') }}
        shard: [1, 2, 3]
    runs-on: ${{ matrix.backend == 'cpu' && 'ubuntu-24.04' || fromJSON(format('["self-hosted", "{0}"]', matrix.backend)) }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          backend: ${{ matrix.backend }}
          arguments: --suite full --shard ${{ matrix.shard }}/3
          name: shard-${{ matrix.backend }}-${{ matrix.shard }}

  # One job for each backend, so that a backend with no shard at all fails too.
  report:
    needs: full
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.PPLREG_BACKENDS || '["cpu"]') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/install-without-engine
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-${{ matrix.backend }}-*
          merge-multiple: true
          path: shards
      - name: Merge the shards
        run: |
          code=0
          pplreg report shards/*.json --annotations --json reports/full.json --markdown reports/full.md \
            --junit reports/full.xml --html reports/full.html || code=$?
          if [[ -f reports/full.md ]]; then cat reports/full.md >> "$GITHUB_STEP_SUMMARY"; fi
          exit "$code"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: full-${{ matrix.backend }}
          path: reports/
          overwrite: true

  variance:
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.PPLREG_BACKENDS || '["cpu"]') }}
    runs-on: ${{ matrix.backend == 'cpu' && 'ubuntu-24.04' || fromJSON(format('["self-hosted", "{0}"]', matrix.backend)) }}
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          session: variance
          backend: ${{ matrix.backend }}
          arguments: --duration 1800 --load
          name: variance-${{ matrix.backend }}

  sanitize:
    if: ${{ contains(fromJSON(vars.PPLREG_BACKENDS || '["cpu"]'), 'cuda') }}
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
          arguments: --sanitize -k zoo
          name: sanitize-cuda

  explore:
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.PPLREG_BACKENDS || '["cpu"]') }}
    runs-on: ${{ matrix.backend == 'cpu' && 'ubuntu-24.04' || fromJSON(format('["self-hosted", "{0}"]', matrix.backend)) }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          session: explore
          backend: ${{ matrix.backend }}
          arguments: --duration 1800 --seed ${{ github.run_number }} --output reports/findings
          name: explore-${{ matrix.backend }}

  # A sample of the fault benchmark, so that its figures cannot go stale unseen.
  faults:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: >-
          nox -s faults -- --part gate --part bugs --part quick-bugs --tool pplreg --fail-fast
          --only rms-norm-tail flash-block-seam slight-gain norm-division norm-tail clamp-one-thread

  real-models:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      # This fetches WikiText-2, without which the tests would skip.
      - uses: ./.github/actions/measure
        with:
          backend: cpu
          arguments: -k distilgpt2-f16
          name: real-models
      - run: PPLREG_WIKITEXT="$PPLREG_CACHE/corpora/wiki.test.raw" nox -s tests -- -m real_models
