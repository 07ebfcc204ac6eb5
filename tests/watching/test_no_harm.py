"""Watching keeps nothing alive, leaves nothing behind, and contains its own bugs."""

import atexit
import logging
from unittest.mock import Mock

import pytest

import gpumagic as gm
from gpumagic.checks.limits import Limits
from gpumagic.checks.redzones import Redzones
from gpumagic.libraries.cupy import launches
from gpumagic.marks import stacks
from gpumagic.marks.stream_marks import StreamMarks
from gpumagic.watching import budget
from shells import KERNELS, Shell

# A kernel that gets redzones, and no instrumented copy.
COUNT = """
count = cp.ReductionKernel("int32 x", "int32 y", "x", "a + b", "y = a + 1", "0", "count")
def run():
    x = cp.zeros(1, "i")
    return [count(x, x[0]), count(x, x[0]), int(x[0])][-1]
"""
BUGS = [
    (stacks, "walk", "not watched"),
    (StreamMarks, "begin_call", "not watched"),
    (StreamMarks, "end_call", "not watched"),
    (launches, "describe_generated", "not checked"),
    (Limits, "prepare", "not checked"),
    (Redzones, "launch", "not checked"),
    (Redzones, "verify", "not checked"),
]


@pytest.fixture
def shell(cp):
    return Shell(KERNELS + COUNT + "del old_ok, old_bad")


def broken(*args, **kwargs):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize(("owner", "name", "lost"), BUGS)
def test_after_a_bug_of_ours_the_call_runs_once_with_one_notice(
    shell, monkeypatch, capsys, caplog, owner, name, lost
):
    monkeypatch.delenv("GPUMAGIC_RAISE")
    monkeypatch.setattr(owner, name, broken)
    with caplog.at_level(logging.ERROR, "gpumagic"):
        assert shell.ok("%config GPUMagic.check = True\nrun()") == 2
    (notice,) = capsys.readouterr().err.splitlines()
    assert lost in notice and "ZeroDivisionError: planted" in notice
    (record,) = caplog.records
    assert record.name == "gpumagic" and record.exc_info[0] is ZeroDivisionError


def test_in_tests_a_bug_of_ours_raises(shell, monkeypatch):
    monkeypatch.setattr(stacks, "walk", broken)
    assert isinstance(shell.fails("run()"), ZeroDivisionError)


@pytest.mark.parametrize("call", ["ok(*G, stream=5)", "cp.RawKernel('no C', 'k')(*G)"])
@pytest.mark.parametrize("check", [False, True])
def test_a_wrong_call_is_no_bug_of_ours(shell, capsys, call, check):
    error = shell.fails(f"%config GPUMagic.check = {check}\n{call}")
    assert type(error).__name__ in ("AttributeError", "CompileException")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["RawKernel", "ElementwiseKernel", "RawModule"])
def test_a_mock_passes_for_its_class(cp, name):
    older = Mock(spec=getattr(cp, name))
    Shell()
    kind = getattr(cp, name)
    assert isinstance(older, kind) and isinstance(Mock(spec=kind), kind)
    assert not isinstance(Mock(), kind)


def test_a_stream_for_each_launch_is_not_kept(shell, machine, monkeypatch):
    monkeypatch.setattr(budget, "EXACT_CALLS", 10)
    monkeypatch.setattr(budget, "_TIME_PER_MARK_TIME", 1e9)
    shell.variables["machine"] = machine
    assert (
        shell.ok("for _ in range(300): ok(*G, stream=cp.cuda.Stream())\nlen(machine.streams)") < 20
    )
    assert not machine.undefined


def test_unloading_leaves_no_exit_handler(monkeypatch):
    handlers = []
    monkeypatch.setattr(atexit, "register", handlers.append)
    monkeypatch.setattr(atexit, "unregister", handlers.remove)

    def ours():
        return [each for each in handlers if each.__module__.startswith("gpumagic")]

    shell = Shell()
    shell.ok("%%device cpu --isolate\nx = 1")
    shell.ok("%%device cpu --stream s --async\ny = 1")
    assert len(ours()) == 2
    shell.ok("%unload_ext gpumagic")
    assert not ours()


def test_watch_leaves_a_configured_check_on(shell):
    shell.ok("%config GPUMagic.check = True")
    shell.ok("gm.watch()")
    assert isinstance(shell.fails("ok((1,), (1,), (5,))"), gm.LaunchError)
