"""``torch.stft`` without ``return_complex``, which gave pairs of real numbers and now raises.

With a complex signal the same call works, and gives complex numbers. The rewrite is one-sided, as
the old call was by default, and torch refuses that for a complex signal. So it is right, or raises.
"""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.rule import Results, argument, rule
from apex_compat.migrate.source import Source

__all__ = ["real_stft"]

_ONESIDED_POSITION, _RETURN_COMPLEX_POSITION = 8, 9


@rule(r"\.stft\b", ast.Call)
def real_stft(source: Source, call: ast.Call) -> Results:
    if not isinstance(call.func, ast.Attribute):
        return
    if scopes.dotted_name(source, call.func) != "torch.stft":
        return
    hidden = any(isinstance(value, ast.Starred) for value in call.args)
    decided = any(keyword.arg in (None, "return_complex") for keyword in call.keywords)
    if hidden or decided or not 0 < len(call.args) <= _RETURN_COMPLEX_POSITION:
        return
    onesided = argument(call, _ONESIDED_POSITION, "onesided")
    if onesided and ast.unparse(onesided) != "True":
        step = "pass return_complex=True, and take torch.view_as_real of the result"
        yield Finding(source.start(call), f"if this signal is real, {step}")
        return
    start, bracket = source.start(call), source.end(call) - 1
    last = max(map(source.end, [*call.args, *call.keywords]))
    # What follows the last argument may be its own brackets, a comma and comments.
    rest = [line.partition("#")[0] for line in source.text[last:bracket].splitlines()]
    comma = "" if "," in "".join(rest) else ", "
    yield Edit(start, start, f"{ast.unparse(call.func.value)}.view_as_real(")
    yield Edit(bracket, bracket, f"{comma}{'onesided=True, ' * (not onesided)}return_complex=True)")
