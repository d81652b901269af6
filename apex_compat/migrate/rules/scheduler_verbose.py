"""``verbose=`` of torch's learning rate schedulers, which only printed and went in torch 2.7."""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["scheduler_verbose"]


@rule(r"(?:LR|Plateau|Restarts)\s*\(", ast.Call, on_import="a scheduler's verbose= is dropped")
def scheduler_verbose(source: Source, call: ast.Call) -> Results:
    verbose = [keyword for keyword in call.keywords if keyword.arg == "verbose"]
    if verbose and any(isinstance(node, ast.Call) for node in ast.walk(verbose[0])):
        return  # the call may do something else too
    name = scopes.dotted_name(source, call.func) if verbose else None
    arguments = sorted([*call.args, *call.keywords], key=source.start)
    if name and name.startswith("torch.optim.lr_scheduler.") and len(arguments) > 1:
        yield from source.remove_items(arguments, verbose)
