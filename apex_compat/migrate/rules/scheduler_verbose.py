"""``verbose`` of torch's learning rate schedulers, which only printed and went in torch 2.7."""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, is_super_init, rule
from apex_compat.migrate.source import Source

__all__ = ["scheduler_verbose"]


@rule(
    r"(?:LR|Plateau|Restarts)\s*\(|\.__init__\s*\(.*verbose",
    ast.Call,
    on_import="a scheduler's verbose is dropped",
)
def scheduler_verbose(source: Source, call: ast.Call) -> Results:
    verbose: list[ast.AST] = [keyword for keyword in call.keywords if keyword.arg == "verbose"]
    if verbose and any(isinstance(node, ast.Call) for node in ast.walk(verbose[0])):
        return  # the call may do something else too
    scheduler = scopes.base_class(source, call) if is_super_init(call) else None
    scheduler = scheduler or scopes.dotted_name(source, call.func) or ""
    if not scheduler.startswith("torch.optim.lr_scheduler."):
        return
    verbose += [value for value in call.args[1:] if getattr(value, "id", None) == "verbose"]
    # Until torch 1.7 it came fifth here, where it would now be taken as the threshold.
    if scheduler.endswith("Plateau") and not verbose:
        verbose += [value for value in call.args[4:5] if ast.unparse(value) in ("True", "False")]
    arguments = sorted([*call.args, *call.keywords], key=source.start)
    if len(verbose) == 1 and len(arguments) > 1 and source.is_bare(verbose[0]):
        yield from source.remove_items(arguments, verbose)
