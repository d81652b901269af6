"""The old behaviour of calls that now raise. `apex_compat._catalog.behaviours` lists them.

Most are called with the function that has just failed, and its arguments.
"""

__all__ = ["INCURABLE"]

#: What a cure returns for arguments that were refused in apex's day too, or that are ambiguous.
INCURABLE = object()
