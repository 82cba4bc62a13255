name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
  packages: write
  id-token: write # cosign signs as this workflow
jobs:
  release:
    runs-on: ubuntu-latest
    env:
      VERSION: ${{ github.ref_name }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          # The newest patch, not the oldest that go.mod allows.
          go-version: "1.26"
          check-latest: true
      - uses: sigstore/cosign-installer@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: make vulncheck test-release
      - run: make publish
