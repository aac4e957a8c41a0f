name: test
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow user namespaces, for the tests of shaped links
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash tests/run.sh
