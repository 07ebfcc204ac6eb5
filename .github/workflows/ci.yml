name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      # .ci/run needs Debian and root, to install Chromium.
      image: python:3.11-bookworm
      # The tests start processes that must be reaped, and pass arrays through /dev/shm.
      options: --init --shm-size 2g
    env:
      PIP_NO_CACHE_DIR: "1" # the CUDA wheels would fill the runner's disk
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run
