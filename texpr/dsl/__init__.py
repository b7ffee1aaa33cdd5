"""The two ways to write an operator: Python builders and .tx text."""
