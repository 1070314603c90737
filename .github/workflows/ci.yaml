name: ci
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}
concurrency: {group: "${{ github.ref }}", cancel-in-progress: true}

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix: {target: [test, test-compat]}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}  # tests/release takes earlier releases from Git
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for vLLM, and load the module that the lab's nodes need
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet && sudo modprobe br_netfilter
      - name: make ${{ matrix.target }}, as root for the real nodes
        run: sudo env CI=true "PATH=$PATH" make ${{ matrix.target }}

  image:
    runs-on: ubuntu-24.04
    services:
      registry: {image: "registry:2", ports: ["5000:5000"]}
    steps:
      - uses: actions/checkout@v4
      - run: make image REGISTRY=localhost:5000 TAG=ci
      - run: docker run --rm --read-only -i localhost:5000/kvpush:ci render -f - < examples/p5en.yaml
