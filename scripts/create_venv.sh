#!/bin/sh
# Usage: create_venv.sh DIRECTORY REQUIREMENT...
# Installs the requirements into a virtual environment with the Python of .python-version, which uv finds or downloads.
set -eu
cd "$(dirname "$0")/.."
environment=$1
shift
uv=$(scripts/find_uv.sh)
version=$(cat .python-version)

if ! "$environment/bin/python" --version 2>/dev/null | grep -q "^Python $version\."; then
    "$uv" venv --quiet --clear --python "$version" "$environment" || {
        echo "error: Python $version is required, because h5py has no build for later versions." >&2
        echo "uv could not find or download it. Install it (for example, pyenv install $version) and retry." >&2
        exit 2
    }
fi
"$uv" pip install --quiet --python "$environment" --upgrade "$@"
