"""The source rewriter behind ``apex-compat migrate``. It never imports torch."""
