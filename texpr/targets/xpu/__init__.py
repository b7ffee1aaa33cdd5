"""Kunlunxin XPU: XPU C, and a simulator that runs it on the host."""
