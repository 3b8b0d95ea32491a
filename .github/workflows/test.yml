name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: backbones-${{ hashFiles('data_cards/backbones.md') }}
      - run: make test
        env:
          PIP_NO_CACHE_DIR: "1" # A second copy of PyTorch would fill the disk.
