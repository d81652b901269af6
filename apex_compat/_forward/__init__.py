"""Modules: their wrappers, which open scopes and cast at boundaries, and `protect`."""
