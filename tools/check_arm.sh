#!/usr/bin/env bash
# Run the integer kernels on an emulated Arm CPU, with the dot product and then with i8mm. It takes about ten minutes.
# It needs qemu-aarch64 (Debian's qemu-user), micromamba, and x86-64 Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --quiet --yes --prefix "$work/arm" --platform linux-aarch64 --channel conda-forge \
    python=3.11 libstdcxx sysroot_linux-aarch64=2.28
"${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$work/packages" --constraint constraints.txt \
    --only-binary :all: --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 gguf jax jaxtyping numba platformdirs webencodings

on() {
    PYTHONPATH=$work/packages:$PWD KERNELBOOK_CACHE=$work/cache NUMBA_CPU_NAME=$1 NUMBA_CPU_FEATURES='' \
        qemu-aarch64 -cpu max -L "$work/arm/aarch64-conda-linux-gnu/sysroot" "$work/arm/bin/python3.11" \
        tests/ops/on_arm.py "${@:2}"
}
on apple-m1 sdot q8_0 iq4_xs q6_k
on apple-m2 smmla q4_k q6_k
