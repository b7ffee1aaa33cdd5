import importlib.util
import logging

import pytest

# These tests import torch as they are collected, which only `make test-models` installs.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*.py"]


@pytest.fixture(autouse=True)
def fresh_graphs():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """torch writes out each of its steps if this logger has a handler, and pytest has just given it some."""
    logging.getLogger("torch.__trace").handlers.clear()
