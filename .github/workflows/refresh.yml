name: Refresh baselines

on:
  workflow_dispatch:
    inputs:
      backend:
        description: The backend to record
        type: choice
        options: [cpu, cuda, metal]
        default: cpu
      runner:
        description: A runner's label, if not the one that the gate uses
        type: string
      accept-failures:
        description: Record failing cases too, as on a platform's first run
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  record:
    name: record (${{ matrix.corpus }})
    strategy:
      matrix:
        include:
          - { corpus: default, arguments: --suite full }
          - { corpus: sample, arguments: --suite full -f sample }
    runs-on: ${{ inputs.runner || inputs.backend == 'cpu' && 'ubuntu-24.04' || fromJSON(format('["self-hosted", "{0}"]', inputs.backend)) }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/measure
        with:
          session: refresh
          backend: ${{ inputs.backend }}
          arguments: ${{ matrix.arguments }} ${{ inputs.accept-failures && '--accept-failures' || '' }}
          name: recorded-${{ matrix.corpus }}

  accept:
    needs: record
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/install-without-engine
      - uses: actions/download-artifact@v8
        with:
          pattern: recorded-*
          merge-multiple: true
          path: results
      - name: Accept the results
        env:
          FAILURES: ${{ inputs.accept-failures && 'yes' || '' }}
        run: |
          pplreg refresh --from results/recorded-default.json ${FAILURES:+--accept-failures}
          pplreg refresh --from results/recorded-sample.json ${FAILURES:+--accept-failures}
          git add baselines
          git diff --cached --binary > "$RUNNER_TEMP/baselines.patch"
      - uses: actions/upload-artifact@v7
        with:
          name: patch
          path: ${{ runner.temp }}/baselines.patch
          overwrite: true

  # The only job that can write. It installs nothing, and runs none of the repository's code.
  propose:
    needs: accept
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: patch
          path: ${{ runner.temp }}
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
          BACKEND: ${{ inputs.backend }}
        run: |
          if [[ ! -s $RUNNER_TEMP/baselines.patch ]]; then
            echo "No baseline changed." >> "$GITHUB_STEP_SUMMARY"
            exit
          fi
          branch=baselines/$BACKEND-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT
          title="Refresh the $BACKEND baselines"
          run=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID
          body="Recorded at $GITHUB_SHA. What changed in each case is in the summary of $run"
          git switch --create "$branch"
          git apply --index --include='baselines/*' "$RUNNER_TEMP/baselines.patch"
          git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
            commit --message "$title" --message "$body"
          git -c credential.helper='!gh auth git-credential' push origin "$branch"
          gh pr create --base "$GITHUB_REF_NAME" --head "$branch" --title "$title" --body "$body" \
            >> "$GITHUB_STEP_SUMMARY"
