"""The facts that the import errors, the alias, the rewriter and the docs share. Free of torch."""
