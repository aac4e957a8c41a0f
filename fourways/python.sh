# shellcheck shell=bash
# Sourced with $root set. `find_python MODULES PACKAGES...` sets $python to the active Python if
# it has the modules and torch 2.11 or later, and
# otherwise to the project's .venv, which it makes and fills if need be.
find_python() {
    local modules=$1 venv=${root:?}/.venv
    local check='import importlib.metadata as m, importlib.util as u, sys
recent = [int(part) for part in m.version("torch").split(".")[:2]] >= [2, 11]
sys.exit(not (recent and all(map(u.find_spec, sys.argv[1].split()))))'
    shift
    for python in python python3 "$venv/bin/python"; do
        if "$python" -c "$check" "torch torchvision filelock numpy $modules" 2>/dev/null; then
            return
        fi
    done
    echo "Installing the packages into $venv; this happens once." >&2
    "$python" -m pip --version >/dev/null 2>&1 || python3 -m venv "$venv"
    "$python" -m pip install --quiet 'torch>=2.11,<2.17' torchvision filelock numpy matplotlib "$@"
}
