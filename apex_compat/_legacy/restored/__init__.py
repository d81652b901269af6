"""Removed functions and classes that have no exact successor. The catalog names each one."""
