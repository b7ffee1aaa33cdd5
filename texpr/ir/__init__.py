"""Formulas: dtypes, indices, scalar expressions, stages, and the NumPy reference."""
