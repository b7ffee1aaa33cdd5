"""texpr's pytest plugin. It lies outside the package, so that starting pytest imports neither texpr nor NumPy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from texpr.testing.golden import Golden

_UPDATE = "--update-golden"


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(parser: "pytest.Parser") -> Iterator[None]:
    """Adds the option after the conftest files have loaded, because a project may have its own of that name."""
    yield
    try:
        _, unknown = parser.parse_known_and_unknown_args([_UPDATE])
    except pytest.UsageError:  # it has, and that one takes a value
        return
    if unknown:
        parser.getgroup("texpr").addoption(_UPDATE, action="store_true", help="Rewrite texpr's golden files.")


@pytest.fixture
def golden(request: "pytest.FixtureRequest") -> "Golden":
    """`golden(op, target, name=None, **compile_arguments)` compares generated source with a file beside the test."""
    from texpr.testing.golden import Golden

    return Golden(request.node, bool(request.config.getoption(_UPDATE, False)))
