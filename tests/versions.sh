#!/usr/bin/env bash
# versions.sh UV [NAME ...] runs the suite on other releases, each in an environment of its own.
# uv takes each Python from PATH or from pyenv, and downloads one that is in neither.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=$1
shift
for folder in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin; do PATH=$PATH:$folder; done

suite() {
  local environment=".venv-$1" python=$2
  shift 2
  "$uv" venv -q --seed --allow-existing --python "$python" "$environment"
  "$uv" pip install -q --python "$environment" -e '.[test]' "$@"
  "$environment/bin/python" -c "import sys, torch; print(sys.version, torch.__version__)"
  tests/run.sh "$environment/bin/python"
}

for name in ${@:-oldest ci newest}; do
  case $name in
    # The virtual GPU needs CUDA 13, so its absence is no failure here.
    oldest) CI= suite oldest 3.10 'torch==2.4.*' 'torchvision==0.19.*' 'numpy<2' ;;
    ci) suite ci 3.11 -e '.[libraries]' 'torch==2.14.*' ;;
    newest) suite newest 3.13 --upgrade torch torchvision ;;
    3.*) suite "$name" "$name" --upgrade torch torchvision ;;
    *) echo "Unknown name $name. Use oldest, ci, newest or a Python such as 3.14." >&2 && exit 2 ;;
  esac
done
