"""Whole-program passes that do not depend on the machine."""
