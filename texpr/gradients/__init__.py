"""Reverse-mode differentiation of formulas. It runs as an op is traced, so a gradient is an ordinary op."""
