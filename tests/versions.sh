#!/usr/bin/env bash
# Runs the suite on each supported end of the range of torch, in an environment of its own.
# The oldest needs Python 3.10 to 3.12. Where 2.13.0 resolves to a CUDA build, point pip at
# PyTorch's CPU wheels to cover a CPU build as well.
set -euo pipefail
cd "$(dirname "$0")/.."

suite() {
  local environment=".venv-$1" python=$2
  shift 2
  "$python" -m venv "$environment"
  "$environment/bin/python" -m pip install -q -e '.[test]' "$@"
  "$environment/bin/python" -m pytest -q -n 2 --dist loadfile
}

suite 2.14 "${PYTHON:-python3}" -e '.[libraries]' 'torch==2.14.*'
suite 2.13 "${PYTHON:-python3}" 'torch==2.13.0'
suite 2.4 "${OLDEST_PYTHON:-${PYTHON:-python3}}" 'torch==2.4.*' 'torchvision==0.19.*' 'numpy<2'
