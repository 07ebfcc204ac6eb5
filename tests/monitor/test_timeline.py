"""The timeline comes from what cells record, so no panel is open here."""

import signal
import threading

import pytest

import gpumagic
from gpumagic.core.polling import poll
from gpumagic.monitor import timeline
from gpumagic.panel import shell_thread
from gpumagic.runtime import activity, marked_runs, pending
from gpumagic.session import session
from shells import KERNELS, Shell

A, B = "%%device 0 --stream a --async", "%%device 0 --stream b --async"


@pytest.fixture
def shell(cp, surfacing):
    warm = "slow = kernels.spin(400); slow.compile(); ok(*G); x = cp.empty(3); import time"
    return Shell(KERNELS + warm)


def bars():
    streams = gpumagic.status().streams
    return [(streams[bar.row].name, bar) for bar in timeline.bars(streams)]


IN_TURN = {
    "shared data": [f"{A}\nslow(*G); x;", f"{B}\nslow(*G); x;"],
    "--after": [f"{A}\nslow(*G)", f"{B} --after a\nslow(*G)"],
    "one stream": [f"{A}\nslow(*G)", f"{A}\nslow(*G)"],
    "default stream between": [f"{A}\nslow(*G)", "ok(*G)", f"{B} --after none\nslow(*G)"],
    "a waiting cell": [f"{A}\nslow(*G)", "%%device 0 --stream b\nslow(*G)"],
    "a block": [f"{A}\nslow(*G)", "with gm.device(0, 'b'): slow(*G)"],
    "cpu": [f"%%device cpu --stream {s} --async\ngm.launch(time.sleep, 0.3); x;" for s in "ab"],
}


@pytest.mark.parametrize("cells", IN_TURN.values(), ids=IN_TURN)
def test_cells_that_ran_in_turn_do_not_overlap(shell, cells):
    for cell in [*cells, "%gpu sync"]:
        shell.ok(cell)
    (_, first), (_, second) = bars()
    assert first.start < first.end <= second.start <= second.end


def test_with_no_header_work_in_turn_is_drawn_in_turn_and_ends_with_its_marks(shell, monkeypatch):
    monkeypatch.setattr(session, "on_call", shell_thread.note_call)  # as a panel does
    shell.variables["has_ended"] = lambda: poll(lambda: all(bar.end for _, bar in bars()))
    shell.ok("a, b = cp.cuda.Stream(), cp.cuda.Stream()")
    shell.ok("for s in a, b, a:\n    with s: slow(*G); slow(*G)\n    s.synchronize()\nhas_ended()")
    (one, first), (other, second), (again, third) = bars()
    assert one == again != other
    assert first.start < first.end <= second.start < second.end <= third.start < third.end


@pytest.mark.parametrize(
    "then", ["s.begin_capture(); ok(*G); g = s.end_capture()", "driver.cuDevicePrimaryCtxReset(0)"]
)
def test_with_no_header_a_bar_ends_despite_a_capture_or_a_reset(shell, monkeypatch, then):
    monkeypatch.setattr(session, "on_call", shell_thread.note_call)
    shell.ok("from cuda.bindings import driver\ns = cp.cuda.Stream(non_blocking=True); s.use()")
    shell.ok(f"slow(*G); {then}")
    marked_runs.end_all()
    gpumagic.synchronize() if "capture" in then else gpumagic.status()
    (run,) = activity.runs
    poll(lambda: run.end is not None)
    assert run.start <= run.end


def test_cells_that_ran_at_once_overlap(shell):
    shell.ok("long = kernels.spin(60_000); long.compile()")
    shell.ok(f"{A}\nlong(*G)")
    shell.ok(f"{B}\nslow(*G)")
    poll(pending.running()[-1].poll)
    (_, first), (_, second) = bars()
    assert first.end is None and first.start < second.start


def test_only_an_error_with_a_report_is_a_failure(shell):
    shell.fails("%%device 0\n1 / 0")
    shell.fails("%%device 0\nbad(*G)")
    assert [bar.outcome for _, bar in bars()] == ["ZeroDivisionError", "failed"]


def test_an_interrupted_cells_bar_lasts_as_long_as_its_work(shell):
    shell.variables["gate"] = threading.Event()
    shell.variables["interrupt"] = lambda: signal.raise_signal(signal.SIGINT)
    shell.fails("%%device cpu --stream a\ngm.launch(gate.wait); interrupt()")
    ((_, bar),) = bars()
    assert (bar.end, bar.outcome) == (None, "KeyboardInterrupt")
    shell.variables["gate"].set()
    shell.ok("%gpu sync")
    assert bars()[0][1].end is not None


def test_blocks_have_bars_and_a_loops_blocks_share_one(shell):
    shell.ok("for _ in range(300):\n    with gm.device('cpu', 'loop'): pass")
    shell.ok("%%device 0 --stream a\nwith gm.device(0, 'a'): pass\nwith gm.device(0, 'b'): pass")
    names = [name for name, _ in bars()]
    assert names[-3:] == ["loop", "a", "b"] and len(names) < 30


@pytest.mark.gpus(2)
@pytest.mark.parametrize("header", ["", "%%device 0\n"])
def test_only_the_stream_of_the_failed_call_is_drawn_as_failed(shell, header):
    shell_thread.attach(shell.ipython)
    shell.ok("from gpumagic.panel import shell_thread; from gpumagic.session import session")
    shell.fails(
        f"{header}session.on_call = shell_thread.note_call\n"
        "with cp.cuda.Device(1): ok(*G)\nok((1,), (4096,), ())"
    )
    assert {bar.row: bar.outcome for _, bar in bars()} == {0: "failed", 1: ""}


def test_an_exception_does_not_stop_another_threads_bar(shell):
    shell_thread.attach(shell.ipython)
    shell.ok("from gpumagic.panel import shell_thread; from gpumagic.session import session")
    shell.fails(
        "import threading; session.on_call = shell_thread.note_call\n"
        "thread = threading.Thread(target=ok, args=G); thread.start(); thread.join(); 1 / 0"
    )
    assert [bar.outcome for _, bar in bars()] == [""]
