name: Set up nox
description: Puts nox on PATH, and keeps the compiled engine between runs.

inputs:
  python:
    description: The version for a hosted runner. A self-hosted one uses its own python3.
    default: "3.12"

runs:
  using: composite
  steps:
    - if: runner.environment == 'github-hosted'
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}

    - name: Install nox
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/nox"
        "$RUNNER_TEMP/nox/bin/pip" install --quiet nox platformdirs
        echo "$RUNNER_TEMP/nox/bin" >> "$GITHUB_PATH"
        echo "PPLREG_CACHE=${PPLREG_CACHE:-$HOME/.cache/pplreg}" >> "$GITHUB_ENV"

    # A self-hosted runner keeps PPLREG_CACHE on its own disk.
    - name: Cache the engine
      if: runner.environment == 'github-hosted'
      uses: actions/cache@v5
      with:
        path: |
          ${{ env.PPLREG_CACHE }}/wheels
          ${{ env.PPLREG_CACHE }}/native
        key: engine-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('noxfile.py', 'pyproject.toml') }}
