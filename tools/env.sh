# Sourced from the project's root: makes .venv when it is missing or stale, and activates it.

require_compiler() {
    if ! { "${CXX:-g++}" --version || sh -c "${CXX:-g++} --version"; } >/dev/null 2>&1; then
        echo "There is no working C++ compiler (${CXX:-g++}), which building graphs needs." >&2
        echo "Install one (apt install g++, dnf install gcc-c++), or set CXX to one." >&2
        exit 1
    fi
}

make_venv() {
    local python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "warmpipe needs Python 3.11 or newer. Install it, or set PYTHON to one." >&2
        exit 1
    fi
    "$python" -m venv "$1"
}

# install_venv FOLDER [TORCH_VERSION]
install_venv() {
    local constraints wanted
    constraints=$(sed "${2:+s/^torch==.*/torch==$2/}" tools/constraints.txt)
    wanted=$(cat pyproject.toml <(echo "$constraints") <(pwd) | cksum)
    if [[ $(cat "$1/installed" 2>/dev/null) != "$wanted" ]]; then
        echo "Installing warmpipe and its development tools into $1" >&2
        make_venv "$1"
        echo "$constraints" >"$1/constraints.txt"
        "$1/bin/python" -m pip install --quiet -c "$1/constraints.txt" -e '.[dev]' >&2
        echo "$wanted" >"$1/installed"
    fi
}

CUDA_TORCH=2.14.1
CUDA_VENV=$PWD/build/torch-$CUDA_TORCH

install_cuda_venv() { install_venv "$CUDA_VENV" "$CUDA_TORCH"; }

activate_venv() {
    install_venv .venv
    export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
    python -m compileall -q src # As an ordinary install does, so that starts are as quick.
}
