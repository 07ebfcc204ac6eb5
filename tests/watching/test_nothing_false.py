"""A report quotes the right text, and blames nothing that is over or was corrected."""

import os
import random
import sys
import threading
import time

import pytest

import gpumagic as gm
from gpumagic.marks import stream_marks
from gpumagic.watching import budget, calls
from interrupts import Interrupter, changes, state
from notebook import extension_loaded
from shells import KERNELS, Shell

SYNC = "cp.cuda.Device().synchronize()"


@pytest.fixture
def shell(cp):
    return Shell(KERNELS + "ok.compile(); bad.compile()")


@pytest.mark.stress
@pytest.mark.parametrize("mode", ["watched", "checked", "stepped", "refused"])
def test_an_interrupt_at_any_step_leaves_no_call_open(shell, cp, size, mode):
    write = cp.RawKernel('extern "C" __global__ void k(int* x) { *x = 1; }', "k")
    flags = {"checked": {"check": True}, "stepped": {"step": True}}.get(mode, {})

    def launch():
        try:
            write((1,), (4096 if mode == "refused" else 1,), (x,))
        except cp.cuda.driver.CUDADriverError:
            assert mode == "refused"

    with gm.device(0, stream="s", **flags):
        x = cp.zeros(1, "i")
        launch()
        (counter := Interrupter()).run(launch)
        assert len(counter.steps) > 100
        before = state()
        steps = random.Random(0).sample(range(len(counter.steps)), len(counter.steps))
        for at in steps[: size(400, None)]:
            came_out = (interrupter := Interrupter(at)).run(launch)
            assert came_out or interrupter.hit is None
            assert not any(marks.calls for marks in stream_marks.all_marks()), interrupter.hit
            assert not calls._thread.inside and not changes(before), interrupter.hit
    shell.fails(f"bad(*G)\n{SYNC}")
    assert gm.last_error().kernel == "fault_700" and "several" not in str(gm.last_error())


@pytest.mark.parametrize("corrected", ["step(1.5)\nstep(one)", "for v in (1.5, one): step(v)"])
def test_a_corrected_argument_is_not_blamed(shell, machine, corrected):
    shell.ok(
        """import numpy as np\none = np.float32(1)
k = cp.RawKernel('extern "C" __global__ void fill(float v) {}', "fill")
def step(value): k((1,), (1,), (value,))"""
    )
    machine.plant("fill", 700, at=2)
    shell.fails(f"{corrected}\n{SYNC}")
    assert gm.last_error().kernel == "fill" and "argument" not in str(gm.last_error())


def test_several_streams_list_every_shared_call_and_count_what_they_fold(
    shell, machine, monkeypatch
):
    machine.early = True
    monkeypatch.setattr(budget, "EXACT_CALLS", 1)
    monkeypatch.setattr(budget, "_TIME_PER_MARK_TIME", 1e9)
    shell.ok(
        "a, b = (cp.cuda.Stream(non_blocking=True) for _ in 'ab'); slow = kernels.spin(60_000)\n"
        "def deep(n): return deep(n - 1) if n else slow(*G, stream=a)"
    )
    shell.fails("deep(7)\nwith b:\n" + "    ok(*G)\n" * 4 + "    bad(*G)\nb.synchronize()")
    text = str(gm.last_error())
    assert "several streams" in text and "kernel fault_700" in text and "and 6 more lines" in text


@pytest.mark.parametrize("reloaded", [True, False])
def test_an_edited_file_is_not_quoted_wrongly(shell, tmp_path, monkeypatch, reloaded):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "steps.py"
    file.write_text("def run(old, G):\n    old(*G)\n")
    shell.ok("import importlib, linecache, steps; linecache.getlines(steps.__file__);")
    file.write_text("def run(newer, G):\n    newer(*G)\n")
    os.utime(file, (time.time() + 5,) * 2)
    shell.fails("importlib.reload(steps)\n" * reloaded + f"steps.run(bad, G)\n{SYNC}")
    wanted = "newer(*G)" if reloaded else "<the file has been edited since it was loaded>"
    assert gm.last_error().messages[2] == f"in run, steps.py, line 2: {wanted}"


@pytest.mark.parametrize("magic", ["%%time", "%%capture", "%%capture\n%%time", "%%prun -q"])
@pytest.mark.parametrize("guard", ["", "%%device 0\n"])
def test_lines_under_cell_magics_are_the_cells_own(shell, magic, guard):
    above = magic.count("%%")
    shell.ok(f"{magic}\nclass A:\n    def forward(self, *more, **options):\n        bad(*G)")
    shell.ok(f"{magic}\nclass B:\n    def forward(self, *more, **options):\n        ok(*G)")
    shell.run(f"{guard}{magic}\nB().forward()\nA().forward()\n{SYNC}")
    line = above + bool(guard) + 2
    assert gm.last_error().messages[2:4] == [
        f"in forward, In[2], line {above + 3}: bad(*G)",
        f"queued by In[4], line {line}: A().forward()",
    ]
    assert (gm.last_error().cell, gm.last_error().lines) == (4, (line, line))


def test_a_line_of_a_script_under_run_is_not_given_to_the_cell(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(f"{KERNELS}bad(*G)\n{SYNC}")
    shell.run("%run job.py")
    assert f"at job.py, line 6: {SYNC}" in str(gm.last_error())


THREADS = """\
import threading
def work(kernel):
    for _ in range(300): kernel(*G)
threads = [threading.Thread(target=work, args=[each]) for each in (ok, bad)]
for each in threads: each.start()
for each in threads: each.join()"""


def test_with_two_threads_each_launch_lies_before_a_mark_that_names_it(shell, machine, monkeypatch):
    named, writes, launches = {}, [], []
    call = machine.call

    def noting(name, body):
        return call(name, lambda: (name == "cuStreamWriteValue32" and writes.append(1), body())[1])

    monkeypatch.setattr(machine, "call", noting)
    monkeypatch.setattr(
        machine, "launch", lambda name, *rest: launches.append((name, len(writes) + 1))
    )
    monkeypatch.setattr(stream_marks.StreamMarks, "_drop_arrived", lambda self: None)
    sys.setswitchinterval(1e-6)
    shell.ok(THREADS)
    for number, site in stream_marks.on_gpu(0, 0)._marks:
        named[number] = [p[0] for p in site.coalesced.places] if site.coalesced else [site.kernel]
    assert len(launches) == 600 and all(name in named[number] for name, number in launches)


def test_beyond_the_budget_another_thread_on_the_stream_is_a_suspect(shell, monkeypatch):
    monkeypatch.setattr(budget, "EXACT_CALLS", 1)
    shell.fails(f"{THREADS}\n{SYNC}")
    assert 'another thread on stream "default"' in str(gm.last_error())


def test_under_step_overlapping_calls_are_not_taken_for_unwatched_work(shell, monkeypatch):
    both, begin = threading.Barrier(2, timeout=30), stream_marks.StreamMarks.begin_call
    monkeypatch.setattr(
        stream_marks.StreamMarks, "begin_call", lambda *a, **k: (begin(*a, **k), both.wait())
    )
    shell.ok("from concurrent.futures import ThreadPoolExecutor\ndef work(kernel): kernel(*G)")
    shell.fails("%%device 0 --step\nlist(ThreadPoolExecutor(2).map(work, [ok, bad]))")
    text = str(gm.last_error())
    assert "fault_700" in text and "no watched call" not in text


def test_a_function_that_autoreload_has_patched_gets_its_line(shell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "patched.py"
    file.write_text("# one\n\n\ndef run(kernel, G):\n    kernel(*G)\n")
    shell.ok("%load_ext autoreload\n%autoreload 2\nimport patched")
    shell.ok("pass")
    file.write_text("# one\n\n\ndef run(kernel, G):\n    n = 1\n\n    kernel(*G)\n")
    os.utime(file, (time.time() + 5,) * 2)
    shell.fails(f"patched.run(bad, G)\n{SYNC}")
    assert gm.last_error().messages[2] == "in run, patched.py, line 7: kernel(*G)"


def test_a_file_of_cells_under_run_is_not_given_to_the_cell(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.ipy").write_text(f"a = 1\nb = 2\nbad(*G)\n{SYNC}")
    shell.run("%run job.ipy")
    text = str(gm.last_error())
    assert "queued by In[2], line 1: %run job.ipy" in text and "In[2], line 4" not in text


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_a_task_is_not_blamed_on_the_cell_that_defines_it(child_env):
    with extension_loaded(child_env(), f"{KERNELS}import asyncio") as notebook:
        notebook.run("async def work(): bad(*G)")
        report = notebook.run(f"await asyncio.create_task(work())\n{SYNC}").text
    assert "In[2], line 1, in work" in report
    assert "queued by an asyncio task or callback, during In[3]" in report


def test_a_timed_call_is_told_of_step_which_gives_it_a_mark(shell):
    shell.fails(f"%timeit -n1 -r1 bad(*G)\n{SYNC}")
    text = str(gm.last_error())
    assert "call 1, which has no mark of its own" in text
    assert text.count("--step") == 1 and "--trace" not in text


def test_a_stream_for_each_launch_gives_a_report_of_bounded_width(shell, monkeypatch):
    monkeypatch.setattr(budget, "EXACT_CALLS", 1)
    loop = "kept = [cp.cuda.Stream() for _ in range(200)]\nfor s in kept: ok(*G, stream=s)"
    shell.fails(f"{loop}\nbad(*G)\n{SYNC}")
    assert max(map(len, gm.last_error().notes)) < 600
