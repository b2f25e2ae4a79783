#!/bin/sh
# Makes a Python environment with PyTorch in it: install-torch.sh PREFIX cpu|cuda VERSION
set -eu
prefix=$1 device=$2 version=$3

create() {
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge python=3.12 pip tini "$@"
}

case $device in
    # pip's build for Linux brings several GB of CUDA libraries, and MKL would double the size of this one.
    cpu) create "pytorch-cpu=$version" nomkl ;;
    cuda) create && "$prefix/bin/python" -m pip install --no-cache-dir --quiet "torch==$version" ;;
    *) echo "DEVICE must be cpu or cuda, not '$device'" >&2; exit 2 ;;
esac
