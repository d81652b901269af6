"""Short programs, between blank lines, whose last line is their result.

Old releases run them, to make values.json.

    OLD_PYTHON tests/legacy/recorded/programs.py

adds the results of that Python's torch. This file runs on Python 3.7.
"""

import json
import warnings
from pathlib import Path

VALUES = Path(__file__).with_name("values.json")
HEADER = """
import random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, tensor as T
X = torch.arange(24.0).sin().view(3, 4, 2)
"""

#: They raise today, and `run` makes them work. Each is held to the first of these that ran it.
PREFERRED = ("1.4", "1.7", "1.3", "1.1")
RESTORED = VALUES.with_name("restored.txt").read_text().strip().split("\n\n")

#: They give another value today. `--as-torch` gives each release's own.
CHANGED = VALUES.with_name("changed.txt").read_text().strip().split("\n\n")


def run(program, path="<program>"):
    """The result, as plain lists with the dtype of each tensor."""
    *body, last = (HEADER + program).split("\n")
    namespace = {"__name__": "program"}
    source = "\n".join([*body, f"result = {last}"])
    if path != "<program>":  # TorchScript reads the file
        Path(path).write_text(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(source, str(path), "exec"), namespace)
    return plain(namespace["result"])


def plain(value):
    if hasattr(value, "requires_grad"):
        return {"dtype": str(value.dtype), "values": plain(value.tolist())}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return round(value, 6) if isinstance(value, float) else value


def record():
    import tempfile

    import torch

    release = ".".join(torch.__version__.split(".")[:2])
    values = json.loads(VALUES.read_text()) if VALUES.exists() else {}
    values = {program: values.get(program, {}) for program in RESTORED + CHANGED}
    for program in CHANGED + RESTORED * (release in PREFERRED):
        with tempfile.TemporaryDirectory() as folder:
            try:
                values[program][release] = run(program, Path(folder, "program.py"))
            except Exception:
                values[program].pop(release, None)
    for program in RESTORED:
        first = [each for each in PREFERRED if each in values[program]][:1]
        values[program] = {each: values[program][each] for each in first}
    rows = (f"{json.dumps(program)}:\n{json.dumps(values[program])}" for program in values)
    VALUES.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    record()
