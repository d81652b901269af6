"""Reports ``torch.load``, which has refused all but tensors and builtins since torch 2.6.

Only the user knows whether a checkpoint can be trusted, so this is never rewritten.
"""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Finding
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["torch_load"]


@rule(r"load\s*\(", ast.Call)
def torch_load(source: Source, call: ast.Call) -> Results:
    if getattr(call.func, "attr", getattr(call.func, "id", None)) != "load":
        return
    decided = any(keyword.arg in ("weights_only", "pickle_module") for keyword in call.keywords)
    if not decided and scopes.dotted_name(source, call.func) == "torch.load":
        yield Finding(
            source.start(call),
            "torch.load now refuses objects such as argparse.Namespace, and torch 2.16 any file "
            "saved before torch 1.6: pass weights_only=True if the file is newer and holds only "
            "tensors and builtins, or weights_only=False if you trust it to run code. Under "
            "`apex-compat run`, plain data of any age loads as it is",
        )
