#!/usr/bin/env bash
# Runs the whole suite with the given Python: as on a machine with no GPU, then on the virtual GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
options=(-q -rfEs -n 2 --dist loadfile)

CUDA_VISIBLE_DEVICES= "$python" -m pytest "${options[@]}" -m "not gpu"
"$python" -m tests.virtual_gpu --optional -m pytest "${options[@]}" -m gpu
