#!/usr/bin/env bash
# Run the four strategies on one job, and compare them. `bash run_all.sh --help` lists the flags.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=fourways/python.sh
. "$root/fourways/python.sh"
find_python ""
start='import sys; sys.path[0] = sys.argv.pop(1); from fourways.compare import main; main()'
exec "$python" -c "$start" "$root" "$@"
