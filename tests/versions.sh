#!/usr/bin/env bash
# Runs the suite on the torch versions given, by default all three, each in its own environment.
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

for version in ${@:-2.14 2.13 2.4}; do
  case $version in
    2.14) suite 2.14 "${PYTHON:-python3}" -e '.[libraries]' 'torch==2.14.*' ;;
    2.13) suite 2.13 "${PYTHON:-python3}" 'torch==2.13.0' ;;
    2.4) suite 2.4 "${OLDEST_PYTHON:-${PYTHON:-python3}}" 'torch==2.4.*' 'torchvision==0.19.*' 'numpy<2' ;;
    *) echo "Unknown version $version. Use 2.14, 2.13 or 2.4." >&2 && exit 2 ;;
  esac
done
