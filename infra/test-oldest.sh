#!/bin/sh
# Runs the tests of the core with the oldest Python and dependencies that pyproject.toml allows: test-oldest.sh FOLDER
set -eu
folder=$1
shift

floors=$(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
torch=$(echo "$floors" | sed -n 's/^torch==//p')
[ -d "$folder" ] || micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    python=3.11 pip "pytorch-cpu=$torch" nomkl
echo "$floors" | grep -v '^torch' | "$folder/bin/python" -m pip install --quiet --requirement /dev/stdin \
    --editable . httpx hypothesis pytest pytest-timeout pytest-xdist trustme
PATH="$PATH:$PWD/.tools/bin" "$folder/bin/python" -m pytest -n 2 -m "not slow" "$@" \
    tests/schema tests/numerics tests/ledger tests/cli tests/compatibility tests/launch/test_fleet_file.py
