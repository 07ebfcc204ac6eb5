"""Ctrl-C at each step of a guard, and a failure in each driver call."""

import asyncio
import contextlib
import random
import sys
import threading

import pytest

import gpumagic as gm
import sample_kernels as kernels
from gpumagic.runtime import pending
from gpumagic.runtime.scope import close_leaked
from interrupts import Interrupter, changes, state
from shells import KERNELS, Shell

pytestmark = pytest.mark.stress

BLOCKS = {
    "DeviceGuard": "with gm.DeviceGuard(one): pass",
    "StreamGuard": "with gm.StreamGuard(a): pass",
    "reset_stream": "with gm.StreamGuard(a) as guard: guard.reset_stream(b)",
    "MultiStreamGuard": "with gm.MultiStreamGuard([a, b]): pass",
    "device": "with gm.device(one, 'a'): work()",
    "failing body": "with caught(), gm.device([one, two], 'a'): raise KeyError",
    "decorator": "gm.device(one, 'a')(work)()",
    "nested": "with gm.StreamGuard(b), gm.device(one, 'a'), gm.annotate('x'): gm.launch(work)",
    "launch": "gm.launch(work); gm.launch_check(); gm.synchronize()",
    "annotate": "with gm.annotate('x'): work()",
}
CELLS = {
    "plain": "%%device {one} --stream a\nwork()\ngm.launch(work)\n1",
    "async": "%%device {one} --stream a --async --time\ngm.launch(work)",
    "step": "%%device {one},{two} --stream s --step\nwith gm.annotate('x'): work()",
}


@pytest.fixture(params=["cpu", "cuda"])
def names(request):
    return prepare(request, request.param)


@contextlib.contextmanager
def caught():
    try:
        yield
    except KeyError as error:
        if hasattr(error, "__notes__"):
            raise


def prepare(request, kind):
    work = int
    if kind == "cuda":
        request.getfixturevalue("machine")
        request.getfixturevalue("cp").cuda.Device(0).use()
        kernel = kernels.noop()
        work = lambda: kernels.run(kernel)  # noqa: E731
    one, two = f"{kind}:1", f"{kind}:2"
    streams = {"a": gm.stream("a", one), "b": gm.stream("b", two)}
    found = {"gm": gm, "caught": caught, "one": one, "two": two, "work": work}
    return found | streams


@pytest.fixture
def on_gpus(request):
    return prepare(request, "cuda")


def block(text, names):
    code = compile(text, "<block>", "exec")
    return lambda: exec(code, names)


def cell(text, names):
    shell = Shell(KERNELS if names["one"].startswith("cuda") else "")
    shell.variables.update(names)
    return lambda: shell.ok(text.format_map(names))


def interrupters(action, most):
    """One for each place in the code that the action passes, on a seeded one of its visits."""
    action()
    pending.finish_all()
    dry_run = Interrupter()
    dry_run.run(action)
    pending.finish_all()
    chance, count = random.Random(0), len(dry_run.steps)
    places = {dry_run.steps[number]: number for number in chance.sample(range(count), count)}
    numbers = chance.sample(list(places.values()), len(places))[:most]
    assert len(numbers) > 20
    print(f"{len(numbers)} of {len(places)} places", file=sys.__stdout__, flush=True)
    return map(Interrupter, numbers)


@pytest.mark.parametrize("text", BLOCKS.values(), ids=BLOCKS)
def test_an_interrupted_block_puts_everything_back(names, text, size):
    action = block(text, names)
    for interrupter in interrupters(action, size(40, None)):
        before = state()
        came_out = interrupter.run(action)
        assert came_out == bool(interrupter.hit), interrupter.hit
        if came_out and interrupter.as_exit_starts:
            close_leaked()
        assert not changes(before), interrupter.hit
        pending.finish_all()


@pytest.mark.parametrize("text", CELLS.values(), ids=CELLS)
def test_an_interrupted_cell_puts_everything_back(names, text, size):
    action = cell(text, names)
    for interrupter in interrupters(action, size(25, None)):
        before = state()
        interrupter.run(action)
        assert not changes(before), interrupter.hit
        pending.finish_all()
    action()


def interrupt_as_exit_starts(action):
    def on_call(frame, event, argument):
        caller = frame.f_back.f_globals.get("__name__", "")
        if frame.f_code.co_name == "__exit__" and caller in ("", "__main__"):
            raise KeyboardInterrupt

    sys.settrace(on_call)
    try:
        with pytest.raises(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("text", ["%%device cpu:1 --stream a\npass", *list(BLOCKS.values())[:2]])
def test_a_cell_closes_the_block_that_could_not_start_to_leave(request, text):
    action = cell(text, prepare(request, "cpu"))
    before = state()
    interrupt_as_exit_starts(action)
    assert not changes(before)


def test_an_outer_block_closes_the_one_that_could_not_start_to_leave():
    before = state()
    with gm.device("cpu:1"):
        interrupt_as_exit_starts(block("with gm.device('cpu:2', 's'): pass", {"gm": gm}))
        assert gm.current_device() == gm.Device("cpu:2")
    assert not changes(before)


def test_blocks_that_are_held_on_purpose_stay_open():
    def generator():
        with gm.device("cpu:1"):
            yield

    async def task():
        with gm.DeviceGuard("cpu:2"):
            await asyncio.sleep(0)

    before = state()
    with gm.DeviceGuard("cpu:4"), contextlib.ExitStack() as stack:
        for held in (generator(), task()):
            stack.callback(held.close)
            held.send(None)
        stack.enter_context(gm.DeviceGuard("cpu:3"))
        inside = state()
        close_leaked()
        assert not changes(inside)
    assert not changes(before)


def test_a_cpu_stream_runs_jobs_in_order_after_its_first_launch_was_interrupted():
    def first_launch(stream, interrupter):
        with gm.StreamGuard(stream):
            interrupter.run(lambda: gm.launch(int))

    first_launch(gm.stream("warm", "cpu"), Interrupter())
    first_launch(gm.stream("dry", "cpu"), dry_run := Interrupter())
    places = enumerate(code.co_qualname for code, _ in dry_run.steps)
    numbers = [number for number, name in places if name == "Worker.submit"]
    assert numbers
    for number in numbers:
        stream, ran = gm.stream(f"s{number}", "cpu"), []
        first_launch(stream, Interrupter(number))
        with gm.device("cpu", stream):
            for job in range(3):
                gm.launch(lambda job=job, ran=ran: ran.append((job, threading.get_ident())))
        assert ran == [(job, ran[0][1]) for job in range(3)]


def fail_each_call(machine, action, code, most):
    action()
    pending.finish_all()
    start = machine.calls.total()
    action()
    pending.finish_all()
    numbers = range(machine.calls.total() - start)
    failed = 0
    for number in random.Random(0).sample(numbers, min(most or len(numbers), len(numbers))):
        before, notes = state(), []
        machine.fail_call(number, code)
        try:
            action()
        except KeyError as error:
            notes = error.__notes__
        except RuntimeError as error:
            reported = error.code if isinstance(error, gm.Error) else error.status
            assert reported == code, machine.failed_call
            notes = getattr(error, "__notes__", [])
        call = machine.failed_call
        machine.fail_call(sys.maxsize)
        # An --async cell's failure waits for the next check.
        with contextlib.suppress(gm.LaunchError):
            pending.check()
        pending.finish_all()
        failed += call is not None
        if any("could not put back" in note for note in notes):
            put_back_by_hand()
        else:
            assert not changes(before), (number, call)
    assert failed
    print(f"{failed} driver calls failed in turn", file=sys.__stdout__, flush=True)
    action()


def put_back_by_hand():
    from gpumagic.backends.cuda.backend import backend

    backend.reset()
    sys.modules["cupy"].cuda.Device(0).use()


@pytest.mark.parametrize("text", BLOCKS.values(), ids=BLOCKS)
def test_a_failed_driver_call_in_a_block_is_undone_or_named(machine, on_gpus, text, size):
    for code in size([999], [999, 2, 1]):
        fail_each_call(machine, block(text, on_gpus), code, size(25, None))


@pytest.mark.parametrize("text", CELLS.values(), ids=CELLS)
def test_a_failed_driver_call_in_a_cell_is_undone_or_named(machine, on_gpus, text, size):
    action = cell(text, on_gpus)
    for code in size([999], [999, 2, 1]):
        fail_each_call(machine, action, code, size(25, None))
