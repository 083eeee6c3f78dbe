# This runs on our own machine, so no pull request may ever trigger it. A fork can still add a
# workflow of its own: put the runner in a group that allows only this file, on main.
name: gpu
on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  gpu:
    if: github.ref == 'refs/heads/main' && vars.GPUS != ''
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: python3 noxfile.py -s gpu -- --gpus "$GPUS"
        env:
          GPUS: ${{ vars.GPUS }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: build/gpu
