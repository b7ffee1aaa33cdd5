"""Checking compiled programs against the reference."""
