name: Install pplreg without an engine
description: Enough for `pplreg report` and `pplreg refresh --from`. It compiles nothing.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"

    - name: Install pplreg
      shell: bash
      run: |
        python - > "$RUNNER_TEMP/requirements.txt" <<'END'
        import pathlib, tomllib
        needs = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]["dependencies"]
        print(*(name for name in needs if not name.startswith("llama-cpp-python")), sep="\n")
        END
        python -m pip install --quiet --requirement "$RUNNER_TEMP/requirements.txt"
        python -m pip install --quiet --no-deps .
