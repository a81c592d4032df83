name: pplreg
description: Builds a llama.cpp checkout, and fails if its numbers differ from its base's by more than rounding.

inputs:
  backend:
    description: The backend to build and require, such as cpu, cuda, metal, vulkan or rocm.
    default: cpu
  cmake-args:
    description: CMake arguments for the checkout and its base, after the one that enables the backend.
    default: ""
  suite:
    description: default, full, or a TOML file.
    default: ""
  args:
    description: More arguments for `pplreg check`, split at white space. Quotes have no meaning.
    default: ""
  untested:
    description: What to do when kernel code changed and none of it ran, which is warn or fail.
    default: warn
  against:
    description: The branch, tag or full commit hash to compare with, if not the base of the change. Its merge base with the checkout is taken.
    default: ""
  baselines:
    description: A folder of baselines to compare with, in place of a second build.
    default: ""
  path:
    description: The llama.cpp checkout, if it is not the workspace.
    default: .
  artifact:
    description: The name to upload the reports under, if not pplreg-OS-BACKEND.
    default: ""
  token:
    description: Reads the repository, to fetch the base.
    default: ${{ github.token }}

outputs:
  exit-code:
    description: 0 passed, 1 failed, 2 wrong arguments or suite, 125 could not measure.
    value: ${{ steps.check.outputs.exit-code }}
  reports:
    description: The folder with pplreg.json, pplreg.md, pplreg.xml and pplreg.html.
    value: ${{ steps.check.outputs.reports }}

runs:
  using: composite
  steps:
    - name: Find the base
      id: base
      shell: bash
      working-directory: ${{ inputs.path }}
      env:
        AGAINST: ${{ inputs.against }}
        ARGUMENTS: ${{ inputs.args }}
        BASELINES: ${{ inputs.baselines }}
        TOKEN: ${{ inputs.token }}
        EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
        BEFORE: ${{ github.event.before }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: |
        fail() { echo "::error title=pplreg::$2"; exit "$1"; }
        [[ -f include/llama.h ]] || fail 2 "There is no llama.cpp checkout here. Run actions/checkout first, or set path."
        if [[ $BASELINES ]]; then
          [[ -z $AGAINST ]] || fail 2 "Both against and baselines are set. Drop one."
          exit
        fi

        head=$(git rev-parse HEAD)
        # Whether the ref is itself the base, so that no history is needed.
        itself=
        if [[ " ${ARGUMENTS//[[:space:]]/ } " == *" --no-merge-base "* ]]; then itself=yes; fi
        if [[ $AGAINST ]]; then
          ref=$AGAINST
        elif [[ $GITHUB_REF == refs/pull/*/merge && $head == "$GITHUB_SHA" ]]; then
          # What the change was merged into, which can be newer than the event's base.
          ref=$(git cat-file commit HEAD | sed -n '2s/^parent //p') itself=yes
        elif [[ $EVENT_BASE ]]; then
          ref=$EVENT_BASE
        elif [[ $GITHUB_REF == "refs/heads/$DEFAULT_BRANCH" ]]; then
          ref=$BEFORE itself=yes
        else
          ref=$DEFAULT_BRANCH
        fi
        [[ $ref ]] || fail 2 "This event has no base to compare with. Set against or baselines."

        fetch() {
          # The token is never written to disk. The empty value drops a header that the checkout kept.
          key=http.$GITHUB_SERVER_URL/.extraheader
          header="Authorization: Basic $(printf 'x-access-token:%s' "$TOKEN" | base64 | tr -d '\n')"
          GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=$key GIT_CONFIG_VALUE_0='' GIT_CONFIG_KEY_1=$key GIT_CONFIG_VALUE_1=${TOKEN:+$header} \
            git fetch --no-tags --no-recurse-submodules "$@" ||
            fail 125 "The base cannot be fetched. Set against to a branch, a tag or a full commit hash."
        }
        shallow=$(git rev-parse --is-shallow-repository)
        if ! commit=$(git rev-parse --verify --quiet --end-of-options "$ref^{commit}"); then
          depth=()
          if [[ $shallow == true ]]; then depth=(--depth=1); fi
          fetch "${depth[@]}" -- origin "$ref"
          commit=$(git rev-parse --verify 'FETCH_HEAD^{commit}')
        fi
        if [[ -z $itself ]]; then
          if [[ $shallow == true ]]; then fetch --unshallow -- origin "$commit"; fi
          base=$(git merge-base "$commit" HEAD) ||
            fail 125 "$ref and the checkout have no common ancestor. Add --no-merge-base to args."
          [[ $base == "$commit" ]] || echo "::notice title=pplreg::The base is $base, the merge base with $ref."
          commit=$base
        fi
        if [[ $commit == "$head" ]]; then
          echo "::warning title=pplreg::The base is the commit under test, so this run can show no regression."
        fi
        echo "commit=$commit" >> "$GITHUB_OUTPUT"

    - id: python
      if: runner.environment == 'github-hosted'
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false

    # hashFiles() cannot see the action's own folder.
    - name: Name the caches
      id: cache
      shell: bash
      env:
        SUITE: ${{ inputs.suite }}
        ARGUMENTS: ${{ inputs.args }}
      run: |
        digest() { git hash-object --stdin | cut -c 1-16; }
        own=$GITHUB_ACTION_PATH
        system=${ImageOS:-$RUNNER_OS}-$RUNNER_ARCH
        engine=$(cat "$own/noxfile.py" "$own/pyproject.toml" | digest)
        models=$({
          echo "$engine $SUITE $ARGUMENTS"
          cat "$own"/data/*.toml "$own"/pplreg/inputs/*.py "$own"/pplreg/inputs/zoo/*.{py,toml}
          if [[ -f $SUITE ]]; then cat -- "$SUITE"; fi
        } | digest)
        {
          echo "folder=${PPLREG_CACHE:-$HOME/.cache/pplreg}"
          echo "engine=pplreg-quantizer-$system-$engine"
          echo "models=pplreg-models-$system-$models"
        } >> "$GITHUB_OUTPUT"

    # A self-hosted runner keeps the folder on its own disk.
    - name: Restore the quantizer
      id: quantizer
      if: runner.environment == 'github-hosted'
      uses: actions/cache/restore@v5
      with:
        path: ${{ steps.cache.outputs.folder }}/wheels
        key: ${{ steps.cache.outputs.engine }}

    - name: Install pplreg
      id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path || 'python3' }}
        PPLREG_CACHE: ${{ steps.cache.outputs.folder }}
      run: |
        # The bundled engine only quantizes: it is a plain CPU build, whatever the job builds.
        unset CMAKE_ARGS
        home=$RUNNER_TEMP/pplreg
        "$PYTHON" -m venv "$home/nox"
        "$home/nox/bin/pip" install --quiet nox platformdirs
        # With --help, the session compiles the wheel if need be, installs, and measures nothing.
        "$home/nox/bin/nox" -f "$GITHUB_ACTION_PATH/noxfile.py" --envdir "$home" -s perplexity -- --backend cpu --help > /dev/null
        echo "bin=$home/perplexity/bin" >> "$GITHUB_OUTPUT"

    - name: Save the quantizer
      if: runner.environment == 'github-hosted' && steps.quantizer.outputs.cache-hit != 'true'
      uses: actions/cache/save@v5
      with:
        path: ${{ steps.cache.outputs.folder }}/wheels
        key: ${{ steps.cache.outputs.engine }}

    - name: Restore the models
      id: models
      if: runner.environment == 'github-hosted'
      uses: actions/cache/restore@v5
      with:
        path: |
          ${{ steps.cache.outputs.folder }}/models
          ${{ steps.cache.outputs.folder }}/corpora
        key: ${{ steps.cache.outputs.models }}

    - name: Check
      id: check
      shell: bash
      env:
        BIN: ${{ steps.install.outputs.bin }}
        PPLREG_CACHE: ${{ steps.cache.outputs.folder }}
        CHECKOUT: ${{ inputs.path }}
        BASE: ${{ steps.base.outputs.commit }}
        BASELINES: ${{ inputs.baselines }}
        BACKEND: ${{ inputs.backend }}
        MORE_CMAKE_ARGS: ${{ inputs.cmake-args }}
        SUITE: ${{ inputs.suite }}
        ARGUMENTS: ${{ inputs.args }}
        UNTESTED: ${{ inputs.untested }}
      run: |
        name=$(tr '[:lower:]' '[:upper:]' <<< "$BACKEND")
        case $name in
          CPU | AUTO) enable= ;;
          ROCM) enable=-DGGML_HIP=ON ;;
          *) enable=-DGGML_$name=ON ;;
        esac
        export CMAKE_ARGS="$enable $CMAKE_ARGS $MORE_CMAKE_ARGS"

        read -rd '' -a options <<< "$ARGUMENTS" || true
        # A fork's pull request may change a backend that this job does not build.
        if [[ " ${options[*]} " != *" --require-coverage "* && $UNTESTED != fail ]]; then options+=(--allow-untested); fi
        if [[ $SUITE ]]; then options+=(--suite "$SUITE"); fi
        if [[ $BASELINES ]]; then options+=(--baselines "$BASELINES"); else options+=(--against "$BASE" --no-merge-base); fi
        reports=$(mktemp -d "$RUNNER_TEMP/pplreg-reports.XXXXXX")
        echo "reports=$reports" >> "$GITHUB_OUTPUT"

        code=0
        "$BIN/pplreg" check "${options[@]}" --engine "$CHECKOUT" --build --strict --backend "$BACKEND" --annotations \
          --json "$reports/pplreg.json" --markdown "$reports/pplreg.md" \
          --junit "$reports/pplreg.xml" --html "$reports/pplreg.html" || code=$?
        if [[ -f $reports/pplreg.md ]]; then cat "$reports/pplreg.md" >> "$GITHUB_STEP_SUMMARY"; fi
        echo "exit-code=$code" >> "$GITHUB_OUTPUT"
        exit "$code"

    # Only after a pass: a run that failed may lack some, and a cache entry is final.
    - name: Save the models
      if: runner.environment == 'github-hosted' && steps.models.outputs.cache-hit != 'true'
      uses: actions/cache/save@v5
      with:
        path: |
          ${{ steps.cache.outputs.folder }}/models
          ${{ steps.cache.outputs.folder }}/corpora
        key: ${{ steps.cache.outputs.models }}

    - name: Upload the reports
      if: ${{ !cancelled() && steps.check.outputs.reports }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact || format('pplreg-{0}-{1}', runner.os, inputs.backend) }}
        path: ${{ steps.check.outputs.reports }}
