name: nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        session: [compat-torchx, faults, install, matrix, soak, trainers, upstream]
        python: ["3.11"]
        include:
          - { session: "compat(python='3.11', torch='2.10.0')", python: "3.11" }
          - { session: "compat(python='3.13', torch='2.14.1')", python: "3.13" }
          - { session: "compat(python='3.12', torch='2.16.0')", python: "3.12" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python3 noxfile.py -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
  as-root:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends slurm-wlm munge iproute2 python3-venv
      - run: sudo python3 noxfile.py -s slurm
      - run: sudo python3 noxfile.py -s tests -- integration_tests/rpc/test_hosts.py
