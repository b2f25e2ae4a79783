#!/bin/sh
# Makes a Python environment with a CPU build of PyTorch, if one can be had: cpu-venv.sh PYTHON FOLDER
set -eu
python=$1 folder=$2

for installer in "${MAMBA_EXE:-}" micromamba mamba "${CONDA_EXE:-}" conda; do
    command -v "$installer" >/dev/null || continue
    echo "This machine has no GPU, so $installer installs the CPU build of PyTorch"
    version=$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
    "$installer" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        "python=$version" pip pytorch-cpu nomkl && exit 0
    break
done

"$python" -m venv "$folder"
"$folder/bin/python" -m pip install --disable-pip-version-check --quiet uv &&
    "$folder/bin/uv" pip install --quiet --python "$folder/bin/python" --torch-backend cpu torch ||
    echo "WARNING: no CPU build of PyTorch could be had. The usual one takes over 5 GB; choose another with TORCH=..."
