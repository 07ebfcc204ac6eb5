"""--async, --after, --time and %gpu sync."""

import gc
import re
import threading
import types
import weakref
from importlib import resources

import numpy as np
import pytest

import gpumagic as gm
from gpumagic.runtime import pending
from gpumagic.runtime.references import can_hold_data
from notebook import extension_loaded
from shells import KERNELS, Shell

SLOW = "slow = kernels.spin(400); slow.compile(); ok.compile(); x, y = cp.zeros(1), cp.zeros(1)"


@pytest.fixture
def shell(cp):
    return Shell(KERNELS + SLOW)


def overlapped(shell, machine):
    shell.ok("%gpu sync")
    first, second = list(machine.launches)[-2:]
    return second.started < first.finished


@pytest.mark.parametrize(
    ("second", "overlaps"),
    [
        ("%%device 0 --stream b --async\nslow(*G); y;", True),
        ("%%device 0 --stream b --async\nslow(*G); x;", False),
        ("%%device 1 --stream b --async\nok(*G); [x for _ in 'a'];", False),
        ("%%device 0 --stream b --async --after none\nslow(*G); x;", True),
        ("%%device 1 --stream b --async --after a\nok(*G)", False),
        ("%%device 0 --stream b\nok(*G)", False),
        ("%%device 1\nok(*G)", False),
        ("ok(*G)", False),
        ("with side:\n    ok(*G)", False),
        ("with gm.device(0, stream='b'):\n    ok(*G)", False),
    ],
)
@pytest.mark.parametrize("first", ["a", "other"])
def test_who_waits_for_an_async_cell(shell, machine, surfacing, first, second, overlaps):
    shell.ok("side, other = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)")
    shell.ok(f"%%device 0 --stream {first} --async\nslow(*G); x;")
    shell.ok(second.replace("--after a", f"--after {first}"))
    assert overlapped(shell, machine) == overlaps


def test_neither_it_nor_a_plain_cell_after_it_holds_the_host(shell):
    shell.ok("slow = kernels.spin(20_000); slow.compile()")
    shell.ok("%%device 0 --stream a --async\nslow(*G)\n7")
    shell.ok("ok(*G); x;")
    shell.ok("%gpu")
    assert not gm.stream("a").query()


def test_a_plain_cell_in_between_does_not_end_the_overlap(shell, machine):
    shell.ok("%%device 0 --stream a --async\nslow(*G); x;")
    shell.ok("z = 1")
    shell.ok("%%device 0 --stream b --async\nslow(*G); y;")
    assert overlapped(shell, machine)


def test_ordering_creates_no_context_on_gpu_0(cp, machine):
    module = resources.files("gpumagic.doctor") / "kernels.ptx"  # a compile would touch GPU 0
    shell = Shell(f"{KERNELS}data = []; module = cp.RawModule(path={str(module)!r})")
    shell.ok("%%device 1 --stream a --async\nmodule.get_function('spin_300')(*G); data;")
    shell.ok("len(data)")
    assert list(machine.launches)[-1].finished is not None
    shell.ok("%gpu sync")
    assert machine.contexts == [1]


@pytest.mark.parametrize("later", ["%gpu sync", "x.get()", "%%device 0 --stream b\nok(*G)"])
def test_a_fault_is_charged_to_the_async_cell(shell, surfacing, later):
    launched = shell.run("%%device 0 --stream a --async\nok(*G)\nbad(*G)\nz = 1")
    assert launched.success
    shell.fails(later)
    record = gm.last_error()
    assert (record.cell, record.lines, record.stream) == (launched.execution_count, (3, 3), "a")
    assert "could also have caused" not in str(record)
    shell.ok("saved = 1")


def test_after_an_interrupt_the_next_cell_does_not_race(shell, machine):
    shell.run("%%device 0 --stream a\nslow(*G)\nraise KeyboardInterrupt")
    shell.ok("%%device 0 --stream b\nok(*G)")
    assert not overlapped(shell, machine)


def test_time_gives_the_gpus_time_and_the_hosts(shell, capsys):
    shell.ok("%%device 0 --time\nslow(*G)")
    gpu, unit = re.search(
        r"GPU span: ([\d.]+) (m?s); host time: ", capsys.readouterr().out
    ).groups()
    assert float(gpu) >= (400 if unit == "ms" else 0.4)


CPU = """\
import threading, numpy as np, gpumagic as gm
gate, x, y = threading.Event(), np.zeros(2), np.zeros(2)
def held(array):
    gate.wait(20)
    array += 1
def double(array):
    array *= 2
"""


def test_on_the_cpu_launches_on_shared_data_are_ordered_and_others_overlap():
    shell = Shell(CPU + "y += 1")
    shell.ok("%%device cpu --stream a --async\ngm.launch(held, x)")
    shell.ok("%%device cpu --stream b --async\ngm.launch(double, x)")
    shell.ok("%%device cpu --stream c --async\ngm.launch(double, y)")
    gm.stream("c", "cpu").synchronize()
    assert (shell.variables["x"][0], shell.variables["y"][0]) == (0, 2)
    shell.variables["gate"].set()
    assert shell.ok("x[0]") == 2


@pytest.mark.parametrize("header", ["", "%%device cpu:1 --async\n", "%%device cpu:1\n"])
def test_on_the_cpu_plain_code_waits_for_the_data(header):
    shell = Shell(CPU)
    shell.ok("%%device cpu --stream a --async\ngm.launch(held, x)")
    threading.Timer(0.2, shell.variables["gate"].set).start()
    assert shell.ok(f"{header}float(x[0])") == 1


def test_on_the_cpu_a_failure_fails_the_next_cell_once():
    shell = Shell(CPU)
    launched = shell.run("%%device cpu --async\nx;\ngm.launch(int, 'x')")
    assert isinstance(shell.fails("ran = True"), gm.LaunchError)
    assert (gm.last_error().cell, gm.last_error().lines) == (launched.execution_count, (3, 3))
    assert "ran" not in shell.variables
    shell.ok("ran = True")


def test_mentioned_values_live_until_the_work_ends():
    shell = Shell(CPU)
    alive = weakref.ref(shell.variables["x"])
    shell.ok("%%device cpu --async\ngm.launch(gate.wait, 20)\ndel x")
    gc.collect()
    assert alive() is not None
    shell.variables["gate"].set()
    shell.ok("%gpu sync")
    gc.collect()
    assert alive() is None


def test_what_can_hold_data(cp):
    kernel = cp.RawKernel("", "k")
    tools = [np, len, lambda: 0, kernel, cp.add, np.sum, cp.float32, cp.cuda.Stream.null]
    scalars = [1, 2.0, "s", None, np.float32(1), np.dtype("f"), ((1,), (2, (kernel, np.int8(3))))]
    assert [value for value in (*tools, *scalars) if can_hold_data(value)] == []
    holders = [np.zeros(1), [1], {}, (1, ((np.zeros(1),),)), types.SimpleNamespace(), [].append]
    assert all(map(can_hold_data, holders))


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--after a", "needs --async"), ("--async --step", "Choose"), ("--async --after z", '"z"')],
)
def test_flags_that_make_no_sense_are_refused(flags, said):
    assert said in str(Shell().fails(f"%%device cpu {flags}\npass"))


@pytest.mark.unforked
def test_an_async_cells_time_appears_when_it_ends(child_env):
    with extension_loaded(child_env(gpus=0), "import time") as notebook:
        notebook.start("%%device cpu --async --time\ngpumagic.launch(time.sleep, 0.5)")
        started = notebook.finish()
        later = notebook.run("%gpu sync")
    updates = [content for kind, content in later.outputs if kind == "update_display_data"]
    shown = [content for kind, content in started.outputs if kind == "display_data"]
    assert updates[-1]["transient"] == shown[0]["transient"]
    assert re.fullmatch(r"Stream span: .*s; host time: .*s", updates[-1]["data"]["text/plain"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("slow(*G); x;", "with cp.cuda.Stream():\n    ok(*G); x;"),
        ("slow(*G); x;", "with sides[0]:\n    ok(*G)"),
        ("with sides[0]:\n    slow(*G)", "ok(*G)"),
        ("with gm.StreamGuard(gm.stream('c')):\n    slow(*G)", "%%device 1\nok(*G)"),
        ("%time slow(*G); x;", "%%device 0 --stream b --async\n%time ok(*G); x;"),
    ],
)
def test_work_on_other_streams_or_under_a_magic_does_not_race(shell, machine, first, second):
    shell.ok("sides = [cp.cuda.Stream(non_blocking=True)]")
    shell.ok(f"%%device 0 --stream a --async\n{first}")
    shell.ok(second)
    assert not overlapped(shell, machine)


@pytest.mark.parametrize("flags", ["", "--after none"])
def test_a_held_async_stream_does_not_hold_up_another(shell, machine, flags):
    shell.ok("%device 0 --stream a --async")
    shell.ok("slow(*G); x;")
    shell.ok(f"%%device 0 --stream b --async {flags}\nslow(*G); y;")
    assert overlapped(shell, machine)


def test_an_array_taken_out_of_a_container_is_not_reused_too_soon(shell):
    shell.ok("batches = [cp.zeros(4)]; address = batches[0].data.ptr")
    shell.ok("%%device 0 --stream a --async\nslow(*G); batches.pop();")
    assert shell.ok("cp.empty(4).data.ptr != address")


def test_watching_a_pending_cell_leaves_a_global_capture_alone(shell):
    shell.ok("s, t = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)")
    shell.ok("%%device 0 --stream s --async\nslow(*G)")
    shell.ok("t.begin_capture(mode=cp.cuda.runtime.streamCaptureModeGlobal)")
    assert shell.ok("t.end_capture()") is not None


def test_a_failure_that_the_user_has_seen_fails_no_later_cell():
    shell = Shell(CPU)
    shell.ok("%%device cpu --async\ngm.launch(int, 'x')")
    shell.fails("%gpu sync")
    shell.ok("%%device cpu --async\ngm.launch(int, 'y')\ngm.launch(gate.set)")
    shell.variables["gate"].wait(20)
    shell.ok("%gpu error")
    assert "'y'" in gm.last_error().messages[0]
    shell.ok("pass")


def test_cells_of_one_stream_end_in_order_whichever_is_asked_first():
    stream, ended = gm.stream("s", "cpu"), []
    first, second = pending.Pending([stream], []), pending.Pending([stream], [])
    for cell in (first, second):
        cell.when_ended.append(lambda cell=cell: ended.append(cell))
        pending.add(cell)
    assert second.poll()
    assert ended == [first, second]
