name: Prepare a hosted runner
description: Lets the launcher find the image's conda, and keeps compiled files between runs.
inputs:
  compiler-cache:
    description: false for a job that compiles nothing, whose cache would take the place of a full one.
    default: "true"
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        {
          echo "AMP_REGRESS_SETUP=conda"
          echo "CONDA_EXE=$CONDA/bin/conda"
          echo "CCACHE_DIR=$HOME/.cache/ccache"
          echo "CCACHE_MAXSIZE=1G"
          # The compiler is installed afresh, so its date says nothing.
          echo "CCACHE_COMPILERCHECK=content"
        } >>"$GITHUB_ENV"
    - uses: actions/cache@v5
      if: inputs.compiler-cache == 'true'
      with:
        path: ~/.cache/ccache
        key: ccache-${{ github.workflow }}-${{ hashFiles('environment.yml') }}-${{ github.sha }}
        restore-keys: ccache-${{ github.workflow }}-${{ hashFiles('environment.yml') }}-
