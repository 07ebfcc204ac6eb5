"""What a report says about the place of a fault."""

import pytest

import gpumagic as gm
from gpumagic.marks import stream_marks
from shells import KERNELS, Shell


@pytest.fixture
def shell(cp):
    return Shell(KERNELS)


@pytest.mark.parametrize("flags", ["", "--stream s"])
def test_of_three_launches_the_faulty_second_is_named(shell, surfacing, flags):
    shell.ok("x = cp.zeros(3)\nnested = {'weights': [x]}\nhost = [1, 2]")
    error = shell.fails(f"%%device 0 {flags}\nok(*G)\nbad(*G)\nok(*G)\nx.get()")
    record, name = gm.last_error(), "s" if flags else "default"
    assert (record.cell, record.lines, record.kernel) == (error.cell, (3, 3), "fault_700")
    assert (record.stream, record.device, record.sticky) == (name, gm.Device("cuda:0"), True)
    assert record.messages[1:4] == [
        "while running kernel fault_700",
        f"queued by In[{error.cell}], line 3: bad(*G)",
        f'on stream "{name}"',
    ]
    assert record.notes[1].endswith("Lost with it: x, nested.")
    assert "could also have caused" not in str(record)


def test_a_launch_in_a_loop_is_named_with_the_annotations_that_were_open(shell, surfacing):
    shell.ok("def train(i):\n    gm.launch(bad if i == 5 else ok, *G)")
    shell.fails(
        "%%device 0\nfor i in range(9):\n    with gm.annotate(f'batch {i}'):\n        train(i)"
    )
    record = gm.last_error()
    assert (record.lines, record.kernel) == ((4, 4), "fault_700")
    assert [line for line in record.messages if "batch" in line] == ["batch 5"]
    assert record.messages[2].startswith("in train, In[2], line 2: gm.launch(")


def test_a_launch_outside_any_guard_is_named_by_a_later_wait(shell, surfacing):
    launched = shell.run("gm.launch(ok, *G)\nwith gm.annotate('warm-up'):\n    bad(*G)")
    shell.fails("gm.synchronize()")
    assert (gm.last_error().cell, gm.last_error().lines) == (launched.execution_count, (2, 3))
    assert "warm-up" in gm.last_error().messages


def test_a_statement_that_does_more_than_call_a_kernel_names_no_kernel(shell, surfacing):
    shell.fails("%%device 0\nold_ok((1,), (1,), old_bad(*G) or ())")
    assert (gm.last_error().lines, gm.last_error().kernel) == ((2, 2), None)


LOOP = """
for i, _ in enumerate(range(9)):
    ok(*G)
    if i < 6:
        continue
    for j in range(3):
        (bad if j == 2 else ok)(*G)
"""


def test_without_trace_a_loop_is_one_statement(shell, surfacing):
    shell.fails(f"%%device 0{LOOP}")
    assert gm.last_error().lines == (2, 7)
    assert "%gpu check on" in gm.last_error().notes[-1]


def test_a_loop_of_unwatched_work_leads_to_trace(shell, surfacing):
    shell.fails("%%device 0\nfor _ in range(3):\n    old_ok(*G)\n    old_bad(*G)")
    assert "--trace also marks inside loops" in str(gm.last_error())


@pytest.mark.parametrize(("flag", "verb"), [("--trace", "queued"), ("--step", "caused")])
def test_trace_and_step_give_the_line_and_the_iteration(shell, surfacing, flag, verb):
    error = shell.fails(f"%%device 0 {flag}{LOOP}")
    assert gm.last_error().messages[1:5] == [
        "while running kernel fault_700",
        "in iteration 2 (j = 2) of the loop at line 6",
        "in iteration 6 (i = 6) of the loop at line 2",
        f"{verb} by In[{error.cell}], line 7: (bad if j == 2 else ok)(*G)",
    ]
    assert flag != "--step" or shell.variables["i"] == 6


def test_the_record_of_a_trace_is_bounded_and_stays_true(shell, machine, monkeypatch):
    monkeypatch.setattr(stream_marks, "MOST_MARKS_IN_FLIGHT", 20)
    shell.ok("ok.compile(); bad.compile()")
    shell.fails("%%device 0 --trace\nfor i in range(99):\n    (bad if i == 90 else ok)(*G)")
    assert machine.calls["cuStreamWriteValue32"] < 25
    first, last = gm.last_error().lines
    assert first <= 3 <= last
    assert "iteration" not in str(gm.last_error().messages)


def test_where_marks_cannot_be_written_trace_steps_and_says_so(shell, machine, surfacing, capsys):
    machine.can_write_values = False
    shell.fails("%%device 0 --trace\nok(*G)\nbad(*G)\nok(*G)")
    assert "--trace runs as --step" in capsys.readouterr().err
    assert gm.last_error().lines == (3, 3)


def test_where_marks_cannot_be_written_the_report_claims_only_the_cell(shell, machine, surfacing):
    machine.can_write_values = False
    shell.fails("%%device 0\nok(*G)\nbad(*G)\nok(*G)")
    assert (gm.last_error().lines, gm.last_error().kernel) == ((2, 4), None)
    assert "older work" in str(gm.last_error())


@pytest.mark.parametrize("flags", ["--stream s", "--step"])
def test_an_older_fault_is_not_charged_to_the_cell_that_meets_it(shell, surfacing, flags):
    shell.ok("old_bad(*G)")
    shell.fails(f"%%device 0 {flags}\nok(*G)")
    assert gm.last_error().lines is None
    assert "older" in str(gm.last_error()) or "earlier cell" in str(gm.last_error())


def test_a_stream_without_marks_is_named_as_a_suspect(shell, surfacing):
    shell.ok("side = cp.cuda.Stream(non_blocking=True)")
    shell.fails("%%device 0\nwith side:\n    old_bad(*G)\nside.synchronize()")
    assert "the stream in side" in str(gm.last_error())
    assert "caused by" not in str(gm.last_error())


def test_several_streams_with_unfinished_work_are_each_listed(shell, surfacing):
    shell.ok("slow, a, b = kernels.spin(5000), gm.stream('a'), gm.stream('b')")
    shell.ok("slow.compile(); bad.compile()")  # loading may wait for the kernels that are running
    shell.ok("with gm.StreamGuard(a):\n    gm.launch(slow, *G)\n    a.query()")
    shell.fails("with gm.StreamGuard(b):\n    gm.launch(bad, *G)\n    b.synchronize()")
    record = gm.last_error()
    assert record.cell is record.lines is None
    assert "gm.launch(slow" in record.messages[2]
    assert "gm.launch(bad" in record.messages[4] and "kernel fault_700" in record.messages[5]


@pytest.mark.parametrize("flags", ["", "--stream s"])
def test_a_mark_costs_two_calls_at_most_and_no_wait(shell, machine, flags):
    def calls(statements):
        machine.calls.clear()
        shell.ok(f"%%device 0 {flags}\n" + "y = 1\n" * statements)
        return machine.calls.copy()

    calls(1)
    extra = calls(11) - calls(1)
    assert extra["cuStreamWriteValue32"] == 10
    assert extra.pop("cuCtxGetId") == 10  # to notice a reset
    assert set(extra) <= {"cuStreamWriteValue32", "cuStreamIsCapturing"}
    assert extra.total() <= 20


def test_marks_leave_the_overlap_of_the_users_blocking_streams(shell, machine):
    shell.ok("a, b, slow = cp.cuda.Stream(), cp.cuda.Stream(), kernels.spin(1000); slow.compile()")
    shell.ok("%%device 0\nwith a: slow(*G)\nwith b: slow(*G)")
    first, second = list(machine.launches)[-2:]
    assert second.started < first.finished


@pytest.mark.parametrize("flags", ["--stream s", "--stream s --trace", "--step", ""])
def test_a_graph_capture_holds_only_the_users_work(shell, machine, flags):
    shell.ok("s = cp.cuda.Stream(); ok.compile()")
    shell.ok(
        f"%%device 0 {flags}\ns.begin_capture()\nwith s:\n    ok(*G)\n    gm.launch(ok, *G)\n"
        "graph = s.end_capture()"
    )
    assert [work.kind for work in machine.captured] == ["kernel", "kernel"]


MODEL = """
class Model:
    def __init__(self):
        self.side = cp.cuda.Stream(non_blocking=True)
    def fail(self):
        with self.side:
            old_bad(*G)
        self.side.synchronize()
model = Model()
"""


@pytest.mark.parametrize("flags", ["--stream s", "--stream s --step"])
def test_a_stream_hidden_in_an_earlier_definition_is_allowed_for(shell, surfacing, flags):
    shell.ok(MODEL)
    shell.fails(f"%%device 0 {flags}\nok(*G)\nmodel.fail()")
    record = gm.last_error()
    assert "the stream in model" in str(record) or (record.lines, record.stream) == ((3, 3), None)


def test_a_capture_on_a_stream_inside_an_object_survives_the_waits(shell):
    shell.ok(MODEL + "ok.compile()")
    shell.ok("%%device 0 --step\nmodel.side.begin_capture()\nwith model.side:\n    ok(*G)")
    shell.ok("%%device 0\npass")
    assert shell.ok("model.side.end_capture()") is not None


@pytest.mark.gpus(2)
def test_a_fault_that_the_cell_queues_on_another_gpu_fails_it(shell, surfacing):
    shell.ok("def elsewhere():\n    with cp.cuda.Device(1):\n        bad(*G)")
    shell.fails("%%device 0\nok(*G)\nelsewhere()")
    assert "other GPUs" in str(gm.last_error()) or gm.last_error().device == gm.Device("cuda:1")


@pytest.mark.gpus(2)
def test_an_error_raised_on_another_gpu_does_not_name_the_guards(shell):
    shell.fails("%%device 0\nwith cp.cuda.Device(1):\n    cp.empty(1 << 42, 'b')")
    assert (gm.last_error().code, gm.last_error().device) == (2, None)


@pytest.mark.parametrize("arguments", ["x[0]", "args=x[0]", "args=(*x[0],)", "*[x[0]]"])
def test_a_kernel_is_not_named_if_its_arguments_may_queue_work(shell, surfacing, arguments):
    shell.ok("class Lazy:\n    def __getitem__(self, _): return old_bad(*G) or ()\nx = Lazy()")
    shell.fails(f"%%device 0\nold_ok((1,), (1,), {arguments})")
    assert (gm.last_error().lines, gm.last_error().kernel) == ((2, 2), None)


def test_a_kernel_from_before_loading_is_named_by_its_statement(shell, surfacing):
    shell.fails("%%device 0\nok(*G)\nold_bad((1,), (1,), args=())\nok(*G)")
    record = gm.last_error()
    assert (record.lines, record.kernel, record.stack) == ((3, 3), "fault_700", ())
