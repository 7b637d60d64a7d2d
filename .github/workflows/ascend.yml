# Needs a self-hosted runner labelled `ascend`, with CANN, and with torch, torch_npu and triton-ascend in its python3.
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
      - name: See that the runner's versions fit together
        run: source "$CANN_ENV" && python3 torch-ext/liger_kernels/_check/stack.py
      - name: Set up
        id: setup
        run: source "$CANN_ENV" && make setup
      - name: Check every op and a short training on the card
        run: source "$CANN_ENV" && .venv/bin/python -m liger_kernels check --device npu
      - name: Run the tests
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: source "$CANN_ENV" && make pytest
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('liger_kernels_check.md') != '' }}
        run: cat liger_kernels_check.md >> "$GITHUB_STEP_SUMMARY"
