"""Cambricon MLU: BANG C, and a simulator that runs it on the host."""
