"""Random notebooks with one fault each. A fault ends CUDA, so each gets a fork of its own."""

import multiprocessing
import random
import re
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest

import gpumagic as gm
from gpumagic.watching import budget
from shells import KERNELS, Shell

# Each with the frames that it adds to the cell's own.
WAYS = {
    "direct": ("{kernel}(*G)", []),
    "launch": ("gm.launch({kernel}, *G)", []),
    "loop": ("for _ in range(2): {kernel}(*G)", []),
    "function": ("inner({kernel})", ["inner"]),
    "functions": ("outer({kernel})", ["inner", "outer"]),
    "interrupted": ("interrupted({step}); {kernel}(*G)", []),
    "side": ("with side: {kernel}(*G)", []),
    "blocking": ("with blocking: inner({kernel})", ["inner"]),
    "named": ("with gm.StreamGuard(gm.stream('other')): {kernel}(*G)", []),
    "launch on side": ("with side: gm.launch({kernel}, *G)", []),
    "thread": ("on_threads({kernel})", ["inner"]),
    "threads": ("on_threads(ok, {kernel}, ok)", ["inner"]),
}
OWN_STREAM = list(WAYS)[:6]
DOES_NOT_KNOW = ("more places", "cannot place")
FILLERS = ["y = 1", "x.get()", "gm.launch_check()", "gm.synchronize()"]
SETUP = """\
x = cp.zeros(1)
for kernel in (ok, bad, old_ok, old_bad): kernel.compile()
def inner(kernel): kernel(*G)
def outer(kernel): ok(*G); inner(kernel); ok(*G)
from concurrent.futures import ThreadPoolExecutor
from interrupts import Interrupter
def interrupted(step): Interrupter(step).run(lambda: ok(*G))
def on_threads(*kernels):
    with ThreadPoolExecutor() as pool: list(pool.map(inner, kernels))
"""
STREAMS = "side, blocking = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream()"


class Program(NamedTuple):
    cells: list[str]
    culprit: tuple[int, int]  # the cell's number, and the line
    way: str
    watched: bool
    alone: bool  # all its work is on one stream
    spent: bool


def program(rng):
    alone, spent, cells = rng.random() < 0.5, rng.random() < 0.25, []
    counts = [rng.randint(1, 4) for _ in range(rng.randint(1, 2))]
    faulty = rng.choice([(cell, n) for cell, count in enumerate(counts) for n in range(count)])
    stream = rng.choice(["", "--stream s"])
    for cell, count in enumerate(counts):
        flag = rng.choice([None, None, None, "", "", "--trace", "--step"])
        lines = [] if flag is None else [f"%%device 0 {stream} {flag}"]
        for n in range(count):
            way, old = rng.choice(OWN_STREAM if alone else list(WAYS)), rng.random() < 0.3
            kernel = "old_" * old + ("bad" if (cell, n) == faulty else "ok")
            lines.append(WAYS[way][0].format(kernel=kernel, step=rng.randrange(400)))
            if (cell, n) == faulty:
                found = (cell + 2, len(lines)), way, not old or "launch" in way
            if rng.random() < 0.3:
                lines.append(rng.choice(FILLERS if alone else [*FILLERS, "side.synchronize()"]))
        cells.append("\n".join(lines))
    return Program([*cells, "cp.cuda.Device().synchronize()"], *found, alone, spent)


def outcome(case):
    if case.spent:
        budget.EXACT_CALLS, budget._TIME_PER_MARK_TIME = 2, 1e9
    shell = Shell()
    shell.ipython.history_manager.reset()
    shell.ipython.execution_count = 1
    shell.ok(SETUP + STREAMS * (not case.alone))
    next(cell for cell in case.cells if not shell.run(cell).success)
    return gm.last_error()


def check(case, record):
    text, (cell, line) = str(record), case.culprit
    own = case.cells[cell - 2]
    hedged, shared = (
        "could also have caused" in text,
        "were coalesced" in text or "no mark of its own" in text,
    )
    assert record.code == 700
    cells = ["", SETUP, *case.cells]
    for number, place, quoted in re.findall(r"In\[(\d+)\], line (\d+): ([^\n.]+)", text):
        assert cells[int(number)].splitlines()[int(place) - 1].startswith(quoted[:6])
    # The guilty call is named or listed, or the report says that it does not know.
    unknown = hedged or any(words in text for words in DOES_NOT_KNOW)
    assert "fault_700" in text or not case.watched or unknown
    assert record.kernel in (None, "fault_700") or hedged
    assert "several threads" not in text or any("on_threads(ok," in each for each in case.cells)
    if "thread" in case.way:
        return  # such a call has a stack of its own, and no statement
    if case.alone:
        assert not hedged
        assert "noop" not in re.sub("(after|before) kernel noop", "", text) or shared
    if case.alone and case.watched and (not case.spent or re.search("--(trace|step)", own)):
        assert (record.kernel, record.cell, record.lines) == ("fault_700", cell, (line, line))
        assert [frame.function for frame in record.stack] == [*WAYS[case.way][1], "<module>"]
    if case.alone and own.startswith("%%device"):
        assert (record.cell, record.lines) == (cell, (line, line))
    if not case.watched and not hedged:
        assert not record.stack
    if "caused by" in text:
        assert "--step" in own and (record.cell, record.lines) == (cell, (line, line))
    if "--step" in own:
        assert "caused by" in text
    if record.lines is not None and not hedged:
        assert (record.cell, record.lines) == (cell, (line, line))
        assert record.kernel in (None, "fault_700")
    if shared and case.watched and not hedged:
        assert "fault_700" in text
    if record.stream is not None and not hedged:
        assert (record.stream in ("s", "default")) == (case.way in OWN_STREAM)
    if "no marked work" in text or ("no watched call" in text and not hedged):
        assert not case.watched
    if "several streams" in text and not hedged:
        assert f"line {line}:" in text or shared
    if "GPU: the fault is older" in text:
        assert not own.startswith("%%device")


@pytest.mark.stress
def test_a_report_never_states_anything_false(cp, surfacing, size):
    # Once, for all the forks.
    Shell(KERNELS + "import gpumagic.shell.cells, cuda.bindings.driver")
    for seed in range(size(80, 1500)):
        case = program(random.Random(seed))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            record = fork.submit(outcome, case).result()
        try:
            check(case, record)
        except AssertionError as error:
            error.add_note("\n---\n".join([f"seed {seed}: {case[1:]}", *case.cells, str(record)]))
            raise
