name: GPU

# There is no pull_request trigger, so that code from a fork never reaches the self-hosted runner.
# A pull request from a branch of this repository gets its result from the push.
on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    if: ${{ !github.event.repository.fork }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: launchers/start doctor
        env:
          STREAMSCHOOL_EXTRAS: dev
      - run: ci/gpu
        env:
          PYTHON: .venv/bin/python
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: executed-notebooks-gpu
          path: build/
