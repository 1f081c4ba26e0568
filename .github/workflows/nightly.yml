# Every cell on every GPU, merged into one report. Before you add a real GPU, read
# docs/how-to/run_the_nightly_matrix.md.
name: nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  emulated:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/hosted
      - name: Run the shard
        env:
          INDEX: ${{ matrix.shard }}
          COUNT: ${{ strategy.job-total }}
        run: >-
          ./amp_regress --all --emulate all --shard "$INDEX/$COUNT"
          --out "$RUNNER_TEMP/results/shard_$INDEX"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: results-shard-${{ matrix.shard }}
          path: ${{ runner.temp }}/results
          overwrite: true
          retention-days: 7

  slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        checks:
          - seeds false_alarms explain
          - vector_targets qemu recorder_cost script_cost fuzz
          - diff_errors diff_cost diff_regressions
          - mutations
          - newest_pytorch cpp_package
          - recipes inductor oldest_pytest
          - breadth
          - sound_runs gate_errors
          - wheel
          - python_package
          - python_source
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/hosted
      - run: sudo apt-get update && sudo apt-get install --yes libgl1 qemu-user
      - env:
          CHECKS: ${{ matrix.checks }}
        run: xargs ci/nightly <<<"$CHECKS"

  real:
    # A JSON list, such as ["cuda_h100", "cuda_t4"]. Each name is also a runner's label.
    if: vars.GPU_DEVICES != '' && vars.GPU_DEVICES != '[]'
    runs-on: [self-hosted, "${{ matrix.device }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(vars.GPU_DEVICES) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # Keeps .deps/ and build/ from night to night.
          clean: false
      # With --device cuda, a runner that has lost its GPU fails, and does not emulate one.
      - name: Run on the GPU
        env:
          DEVICE: ${{ matrix.device }}
        run: ./amp_regress --all --device cuda --out "$RUNNER_TEMP/results/$DEVICE"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: results-${{ matrix.device }}
          path: ${{ runner.temp }}/results
          overwrite: true
          retention-days: 7

  report:
    needs: [emulated, real]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      actions: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/hosted
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          path: out/results
          merge-multiple: true
      - name: Fetch the last report, if there is one
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          for run in $(gh run list --workflow nightly.yml --branch "$GITHUB_REF_NAME" \
            --status completed --limit 7 --json databaseId --jq '.[].databaseId'); do
            if gh run download "$run" --name report --dir out/baseline; then break; fi
          done
      - name: Merge
        env:
          REAL_DEVICES: ${{ join(fromJSON(vars.GPU_DEVICES || '[]'), ',') }}
        # Requiring one emulated GPU catches a night on which no shard at all reported.
        run: |
          baseline=()
          if [[ -f out/baseline/results.json ]]; then baseline=(--baseline out/baseline); fi
          ./amp_regress report out/results/* "${baseline[@]}" --require "emu_a100,$REAL_DEVICES" \
            --out out/report
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('out/report/summary.md') != '' }}
        run: cat out/report/summary.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: out/report
          overwrite: true
          retention-days: 30
