name: test
on: [push, pull_request]
jobs:
  test:
    name: torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - torch: lowest
            packages: torch==2.11.* torchvision==0.26.*
          - torch: newest  # that pyproject.toml allows
            packages: torch torchvision
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow user namespaces, for the tests of shaped links
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install the packages into the active Python, which tests/run.sh then uses
        run: |
          python -m pip install ${{ matrix.packages }} '.[test]'
          python -m pip uninstall --yes fourways  # the tests must import the checkout
      - run: bash tests/run.sh
