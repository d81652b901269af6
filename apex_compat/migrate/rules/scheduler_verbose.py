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
    verbose += [value for value in call.args[1:] if getattr(value, "id", None) == "verbose"]
    # Until torch 1.7 it came fifth here, where it would now be taken as the threshold.
    if not verbose and source.text_of(call.func).endswith("Plateau"):
        verbose += [value for value in call.args[4:5] if ast.unparse(value) in ("True", "False")]
    if len(verbose) != 1 or not source.is_bare(verbose[0]):
        return
    if any(isinstance(node, ast.Call) for node in ast.walk(verbose[0])):
        return  # the call may do something else too
    inherited = scopes.base_class(source, call) if is_super_init(call) else None
    name = inherited or scopes.dotted_name(source, call.func) or ""
    arguments = sorted([*call.args, *call.keywords], key=source.start)
    if name.startswith("torch.optim.lr_scheduler.") and len(arguments) > 1:
        yield from source.remove_items(arguments, verbose)
