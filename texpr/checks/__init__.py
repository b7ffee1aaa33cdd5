"""Sizes, inputs and expected outputs with which `verify` and an exported folder check a compiled program."""
