"""Time ``apex-compat migrate --check`` on a tree of 10,000 Python files.

The files are copies of the worked migrations and of this package's own source. In one tree a tenth
of them are training scripts that need rewriting, and in the other all of them are. The peer is the
least that a syntax-aware tool could do in one process: parse each file once.
"""

import ast
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import argument_parser, describe

ROOT = Path(__file__).parents[1]


def build_tree(root: Path, files: int, every: int) -> list[Path]:
    """Write ``files`` files, of which one in ``every`` is written against apex."""
    scripts = [path.read_bytes() for path in sorted(ROOT.glob("migrations/*/train.py"))]
    old = itertools.cycle(script for script in scripts if b"from apex " in script)
    other = itertools.cycle(path.read_bytes() for path in sorted(ROOT.glob("apex_compat/**/*.py")))
    paths = [root / f"package{index // 100}" / f"module{index}.py" for index in range(files)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(next(other if index % every else old))
    return paths


def measure(files: int, every: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        paths = build_tree(Path(folder), files, every)
        lines = sum(path.read_bytes().count(b"\n") for path in paths)
        command = [sys.executable, "-m", "apex_compat", "migrate", "--check", folder]
        start = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True)
        ours = time.perf_counter() - start
        if result.returncode != 1:
            raise RuntimeError(result.stderr)
        sample = paths[: files // 10]
        start = time.perf_counter()
        for path in sample:
            ast.parse(path.read_bytes())
        parsing = (time.perf_counter() - start) * files / len(sample)
    return (
        f"{files:,} files, {lines:,} lines, {len(result.stdout.splitlines()):,} to rewrite: "
        f"{ours:.1f} s   ast.parse alone, from a tenth of them: {parsing:.1f} s"
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    args = parser.parse_args()
    print(describe(torch.device("cpu")))
    for every in (10, 1):
        print(measure(args.files, every), flush=True)


if __name__ == "__main__":
    main()
