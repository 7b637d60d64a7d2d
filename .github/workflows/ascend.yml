# Needs a self-hosted runner labelled `ascend`, with CANN, and with torch and torch_npu in its python3.
# It has no pull_request trigger, since that would run a stranger's code on the runner.
name: Ascend NPU

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: ascend

jobs:
  npu:
    runs-on: [self-hosted, linux, ascend]
    timeout-minutes: 180
    env:
      CANN_ENV: ${{ vars.CANN_ENV || '/usr/local/Ascend/ascend-toolkit/set_env.sh' }}
    steps:
      - uses: actions/checkout@v4
      - name: Set up
        id: setup
        run: source "$CANN_ENV" && make setup
      - name: Check every op on the card
        run: source "$CANN_ENV" && .venv/bin/python -m liger_kernels check --device npu
      - name: Run the tests
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: source "$CANN_ENV" && make pytest
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('liger_kernels_check.md') != '' }}
        run: cat liger_kernels_check.md >> "$GITHUB_STEP_SUMMARY"
