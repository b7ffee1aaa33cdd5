"""Modules, argument binding and the compile cache."""
