name: CI
on:
  push:
    branches: [main]
  pull_request:
  # Vulnerabilities are published while nothing changes here.
  schedule:
    - cron: "17 5 * * 1"
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        targets: [test, test-race, lint drift, test-versions, vulncheck]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
      - run: make ${{ matrix.targets }}
