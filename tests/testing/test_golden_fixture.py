"""The `golden` fixture, as another project's tests meet it."""

from pathlib import Path

import pytest

import texpr as tx

pytest_plugins = ["pytester"]

SCALE = "op scale(x: f32[N], k = 2.5) -> y { y[i] = x[i] * k }"
HEAD = f"import pytest\nimport texpr as tx\nscale = tx.parse({SCALE!r})\n"


@pytest.fixture
def project(pytester, monkeypatch):
    """Runs pytest on the given tests, or again on the last ones."""
    monkeypatch.setenv("PYTHONPATH", str(Path(tx.__file__).parents[1]))

    def run(*args, tests=None, process=False):
        if tests:
            pytester.makepyfile(test_ops=tests)
        return (pytester.runpytest_subprocess if process else pytester.runpytest)("-p", "pytest_texpr", *args)

    run.files = lambda: {path.name: path for path in (pytester.path / "golden" / "test_ops").glob("*")}
    # pytester unloads what a run imported, and compiled extensions cannot be loaded twice.
    assert all(tx.compile(tx.parse(SCALE), target).source for target in ("cpu", "bang"))
    return run


def test_a_golden_is_missed_written_matched_and_diffed(project):
    result = project(tests=HEAD + "def test_it(golden): golden(scale, 'bang')")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["there is no golden file *test_it.scale.bang.mlu", "*pytest --update-golden*"])
    assert not project.files()

    project("--update-golden").assert_outcomes(passed=1)
    (path,) = project.files().values()
    source = tx.compile(tx.parse(SCALE), "bang").source
    assert path.read_bytes() == source.encode()

    path.write_bytes(crlf := source.replace("\n", "\r\n").encode())
    project().assert_outcomes(passed=1)
    project("--update-golden").assert_outcomes(passed=1)
    assert path.read_bytes() == crlf

    result = project(tests=HEAD + "def test_it(golden): golden(scale, 'bang', params={'k': 0.75})")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["--- golden", "+++ generated", "-*2.5f*", "+*0.75f*", "*--update-golden*"])
    assert path.read_bytes() == crlf


@pytest.mark.slow
def test_every_call_has_its_own_file_under_xdist(project):
    tests = """
@pytest.mark.parametrize("k", [1.5, 2.5, 3.5, 4.5], ids=["a/b", "a:b", "x" * 300, "x" * 301])
def test_each(golden, k):
    golden(scale, "bang", params={"k": k})

class TestOne:
    def test_twice(self, golden):
        golden(scale, "bang")
        golden(scale, "bang", dims={"N": 7})
        golden(scale, "bang:mlu590", name="../named")

def test_twice(golden):
    golden(scale, "bang", dims={"N": 9})
"""
    project("--update-golden", "-n", "2", tests=HEAD + tests, process=True).assert_outcomes(passed=6)
    assert len(project.files()) == 8
    assert {"TestOne.test_twice.scale.2.bang.mlu", "..%2Fnamed.bang-mlu590.mlu"} < project.files().keys()
    project().assert_outcomes(passed=6)


def test_a_bare_cpu_does_not_follow_the_host(project):
    tests = "def test_it(golden): assert list(golden(scale, 'cpu', name='s').inputs) == ['x']"
    project("--update-golden", tests=HEAD + tests).assert_outcomes(passed=1)
    assert project.files()["s.cpu-avx2.ll"].read_text() == tx.compile(tx.parse(SCALE), "cpu:avx2").source


def test_two_sources_cannot_share_a_name(project):
    tests = "@pytest.mark.parametrize('n', [3, 4])\ndef test_it(golden, n): golden(scale, 'bang', 's', dims={'N': n})"
    result = project("--update-golden", tests=HEAD + tests)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["two different sources share the golden file *"])


@pytest.mark.parametrize(("action", "flag"), [("store_true", "--update-golden"), ("store", "--update-golden=all")])
def test_other_projects_are_not_disturbed(project, pytester, action, flag):
    pytester.makeconftest(f"def pytest_addoption(parser): parser.addoption('--update-golden', action={action!r})")
    tests = """
        import sys
        def test_it(request):
            assert request.config.getoption("--update-golden")
            assert "pytest_texpr" in sys.modules and not {"texpr", "numpy"} & sys.modules.keys()
    """
    project(flag, tests=tests, process=True).assert_outcomes(passed=1)
