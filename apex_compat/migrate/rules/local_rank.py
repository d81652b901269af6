"""``--local_rank``, which ``torch.distributed.launch`` has spelled ``--local-rank`` since 2.0."""

import ast
import re

from apex_compat.migrate.rule import Results, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["local_rank"]


@rule(r"--local_rank['\"]", ast.Call)
def local_rank(source: Source, call: ast.Call) -> Results:
    if method_name(call) != "add_argument" or re.search(r"['\"]--local-rank['\"]", source.text):
        return
    for flag in call.args:
        if isinstance(flag, ast.Constant) and flag.value == "--local_rank":
            # The first spelling names the attribute, so the new one goes second.
            quote = source.text_of(flag)[-1]
            yield source.insert_after(flag, f", {quote}--local-rank{quote}")
