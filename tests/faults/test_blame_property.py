"""Random cells with one fault each. A fault ends CUDA, so each cell gets a fork of its own."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import gpumagic as gm
from shells import KERNELS, Shell

WAYS = {
    "direct": "{kernel}(*G)",
    "launch": "gm.launch({kernel}, *G)",
    "loop": "for _ in range(2): {kernel}(*G)",
    "unmarked": "with side: {kernel}(*G)",
    "blocking": "with blocking: {kernel}(*G)",
    "named": "with gm.StreamGuard(gm.stream('other')): {kernel}(*G)",
    "marked": "with side: gm.launch({kernel}, *G)",
}
OWN_STREAM = ["direct", "launch", "loop"]
FILLERS = ["y = 1", "x.get()", "gm.launch_check()", "gm.synchronize()"]


def program(rng):
    alone = rng.random() < 0.4
    ways = [rng.choice(OWN_STREAM if alone else list(WAYS)) for _ in range(rng.randint(1, 6))]
    faulty = rng.randrange(len(ways))
    flags = rng.choice(["", "--stream s"]), rng.choice(["", "", "--trace", "--step"])
    lines = [f"%%device 0 {' '.join(flags)}"]
    for index, way in enumerate(ways):
        lines.append(WAYS[way].format(kernel="bad" if index == faulty else "ok"))
        if index == faulty:
            culprit = len(lines)
        if rng.random() < 0.4:
            lines.append(rng.choice(FILLERS if alone else [*FILLERS, *["side.synchronize()"] * 3]))
    setup = "x = cp.zeros(1); ok.compile(); bad.compile()\n"
    if not alone:
        setup += "side, blocking = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream()"
    return setup, "\n".join(lines), culprit, ways[faulty], alone


def outcome(setup, cell):
    number = Shell(setup).fails(cell).cell
    return number, gm.last_error()


def test_a_report_never_states_anything_false(cp, surfacing):
    Shell(KERNELS + "import gpumagic.shell.cells, cuda.bindings.driver")  # once, for all the forks
    for seed in range(40):
        setup, cell, culprit, way, alone = program(random.Random(seed))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            number, record = fork.submit(outcome, setup, cell).result()
        text, story = str(record), f"seed {seed}\n{cell}\n{record}"
        hedged = "suspect" in text
        assert record.code == 700, story
        if alone or "--step" in cell:
            assert (record.cell, record.lines) == (number, (culprit, culprit)), story
            assert not hedged, story
        assert ("caused by" in text) == ("--step" in cell), story
        if record.lines is not None and not hedged:
            assert record.lines == (culprit, culprit), story
            assert record.kernel in (None, "fault_700"), story
        if record.stream is not None and not hedged:
            assert (record.stream in ("s", "default")) == (way in OWN_STREAM), story
        if "no marked work" in text:
            assert way in ("unmarked", "blocking", "named"), story
        if "several streams" in text and not hedged:
            assert f"line {culprit}:" in text, story
        assert "GPU: the fault is older" not in text, story
