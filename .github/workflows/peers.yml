# Runs tests/peers each week, one job for each outside program. .ci/peers says what each needs.
name: Peers
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  list:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      peers: ${{ steps.list.outputs.peers }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: list
        shell: bash
        run: |
          peers=$(.ci/peers --list | jq --raw-input --null-input --compact-output '[inputs | split(" ")[0]]')
          echo "peers=$peers" >>"$GITHUB_OUTPUT"
  test:
    needs: list
    strategy:
      fail-fast: false
      matrix:
        peer: ${{ fromJSON(needs.list.outputs.peers) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PEER: ${{ matrix.peer }}
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: matrix.peer == 'vllm'
        run: sudo apt-get -qq update && sudo apt-get -qq install -y libtcmalloc-minimal4
      - name: Install trueroll
        run: |
          python -m pip install uv
          uv venv --python 3.11
          uv pip install --editable '.[dev]'
      - run: .ci/peers "$PEER"
