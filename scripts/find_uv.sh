#!/bin/sh
# Prints the path of uv. If none is on PATH, installs one into .venv-uv with the first Python that works.
set -eu
cd "$(dirname "$0")/.."
bootstrap_directory=$PWD/.venv-uv

if uv --version >/dev/null 2>&1; then
    command -v uv
    exit
fi
if ! "$bootstrap_directory/bin/uv" --version >/dev/null 2>&1; then
    # Run from /, because pyenv's shims fail here when the version in .python-version is not installed.
    for python in ${PYTHON:-} python3 python3.14 python; do
        (cd / && "$python" -m venv --clear "$bootstrap_directory") >/dev/null 2>&1 &&
            "$bootstrap_directory/bin/python" -m pip install --quiet uv >&2 && break
    done
fi
if ! "$bootstrap_directory/bin/uv" --version >/dev/null 2>&1; then
    echo "error: uv is not on PATH, and no Python with venv and pip could install it." >&2
    echo "Install uv (https://docs.astral.sh/uv/), or Python's venv module (python3-venv on Debian)." >&2
    exit 2
fi
echo "$bootstrap_directory/bin/uv"
