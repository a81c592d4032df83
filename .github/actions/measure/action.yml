name: Measure
description: Runs one of pplreg's nox sessions under --strict, and publishes its reports. It follows `setup`.

inputs:
  session:
    description: perplexity, variance, explore or refresh.
    default: perplexity
  backend:
    description: The backend that the run requires.
    required: true
  arguments:
    description: More arguments for pplreg, split at white space.
    default: ""
  name:
    description: The name of the artifact, and of the reports in it.
    required: true
  save-models:
    description: Whether to save the models for later runs. A cache entry is final, so a shard must not.
    default: "false"

runs:
  using: composite
  steps:
    # identities/ is left out: it is keyed by inode, which a restore changes.
    - name: Restore the models
      id: models
      if: runner.environment == 'github-hosted'
      uses: actions/cache/restore@v5
      with:
        path: |
          ${{ env.PPLREG_CACHE }}/models
          ${{ env.PPLREG_CACHE }}/corpora
        key: models-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('data/*default.toml', 'pplreg/inputs/**/*.py', 'pplreg/inputs/zoo/*.toml', 'pyproject.toml') }}

    - name: Run pplreg
      shell: bash
      env:
        SESSION: ${{ inputs.session }}
        BACKEND: ${{ inputs.backend }}
        ARGUMENTS: ${{ inputs.arguments }}
        REPORT: reports/${{ inputs.name }}
      run: |
        read -rd '' -a extra <<< "$ARGUMENTS" || true
        code=0
        nox -s "$SESSION" -- "${extra[@]}" --strict --backend "$BACKEND" --annotations \
          --json "$REPORT.json" --markdown "$REPORT.md" --junit "$REPORT.xml" --html "$REPORT.html" || code=$?
        if [[ -f $REPORT.md ]]; then cat "$REPORT.md" >> "$GITHUB_STEP_SUMMARY"; fi
        exit "$code"

    - name: Save the models
      if: inputs.save-models == 'true' && steps.models.outcome == 'success' && steps.models.outputs.cache-hit != 'true'
      uses: actions/cache/save@v5
      with:
        path: |
          ${{ env.PPLREG_CACHE }}/models
          ${{ env.PPLREG_CACHE }}/corpora
        key: ${{ steps.models.outputs.cache-primary-key }}

    - name: Upload the reports
      if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.name }}
        path: reports/
        overwrite: true
