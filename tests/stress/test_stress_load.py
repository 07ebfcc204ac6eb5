"""Many cells and many threads."""

import contextlib
import gc
import linecache
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpumagic as gm
import sample_kernels as kernels
from gpumagic.marks import stream_marks
from gpumagic.runtime import pending
from interrupts import changes, state
from shells import KERNELS, Shell

pytestmark = pytest.mark.stress

THREADS = 32
CPU_CELLS = [
    "%%device cpu\nx = {n}\ny = x + 1",
    "%%device cpu:1 --stream s --time\ngm.launch(int, {n})",
    "%%device cpu:2 --stream a --async --time\ngm.launch(int, {n})",
    "%%device cpu --trace\nfor i in range(2):\n    with gm.annotate('{n}'): gm.launch(int)",
]
CUDA_CELLS = [
    "%%device 1 --stream s\nok(*G); x = {n}",
    "%%device 0 --time\nok(*G); x = {n}",
    "%%device 1 --stream a --async --time\ngm.launch(ok, *G); x = {n}",
    "%%device 0 --stream {{cp.cuda.Stream(non_blocking=True)}}\nok(*G); x = {n}",
]


def forget_cells(ipython):
    """IPython and linecache keep the text of every cell."""
    history = ipython.history_manager
    history.reset(new_session=False)
    del history.input_hist_parsed[1:], history.input_hist_raw[1:], history.db_input_cache[:]
    ipython.compile._filename_map.clear()
    for name in [name for name in ipython.user_ns if name.startswith("_i")]:
        del ipython.user_ns[name]
        ipython.user_ns_hidden.pop(name, None)
    linecache.clearcache()


def census(shell, machine):
    pending.finish_all()
    while any(thread.name == "gpumagic-async" for thread in threading.enumerate()):
        time.sleep(0.01)
    forget_cells(shell.ipython)
    if machine is not None:
        machine.launches.clear()
        machine.scheduler.destroyed.clear()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    gc.collect()
    return {
        "memory blocks": sys.getallocatedblocks(),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/dev/fd")),
        "lanes": len(stream_marks.all_marks()),
        "streams": len(machine.streams) if machine else 0,
        "events": len(machine.events) if machine else 0,
    }


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts descriptors in /dev/fd")
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_nothing_grows_with_the_number_of_cells(request, monkeypatch, kind, size):
    machine, cells, setup = None, CPU_CELLS, "import gpumagic as gm"
    if kind == "cuda":
        request.getfixturevalue("cp")
        machine, cells, setup = request.getfixturevalue("machine"), CUDA_CELLS, KERNELS
    monkeypatch.setattr(stream_marks, "_MOST_STREAMS", size(16, stream_marks._MOST_STREAMS))
    shell = Shell(setup)
    shell.ipython.execution_count = 1000  # small numbers take no memory

    def run(numbers):
        with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):
            for number in numbers:
                shell.ok(cells[number % len(cells)].format(n=number))
                if number % 1000 == 0:
                    forget_cells(shell.ipython)
            return census(shell, machine)

    # The first cells fill what is bounded: the timeline, the spare lanes and the caches.
    warm, count = size(240, 4000), size(240, 50_000)
    before = run(range(warm))
    after = run(range(warm, warm + count))
    print(f"{count} cells: {before} -> {after}", file=sys.__stdout__, flush=True)
    slack = {"memory blocks": size(120, 2000), "events": 4}
    grown = {key for key in before if after[key] > before[key] + slack.get(key, 0)}
    assert not grown, (before, after)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_threads_never_see_each_others_device_or_stream(request, kind, size):
    cp = request.getfixturevalue("cp") if kind == "cuda" else None
    count = gm.device_count() if cp else 4
    kernel = kernels.noop() if cp else None
    together = threading.Barrier(THREADS, timeout=50)

    def check(stream):
        assert (gm.current_device(), gm.current_stream()) == (stream.device, stream)
        if cp:
            assert cp.cuda.get_current_stream().ptr == stream.handle
            assert cp.cuda.Device().id == cp.empty(1).device.id == stream.device.index
            gm.launch(kernel, (1,), (1,), ())
        else:
            seen = []
            gm.launch(lambda: seen.append(gm.current_stream()))
            stream.synchronize()
            assert seen == [stream]

    def work(number):
        chance = random.Random(number)
        own = [gm.stream(f"t{number}", f"{kind}:{index}") for index in range(count)]
        original = gm.current_device(), gm.current_stream()
        for _ in range(size(2, 100)):
            outer, inner = chance.choices(own, k=2)
            with gm.device(outer.device, outer):
                together.wait()
                check(outer)
                with gm.StreamGuard(inner):
                    together.wait()
                    check(inner)
                check(outer)
            assert (gm.current_device(), gm.current_stream()) == original

    def work_or_release_the_others(number):
        try:
            work(number)
        except threading.BrokenBarrierError:
            return False
        except BaseException:
            together.abort()
            raise
        return True

    if cp:
        cp.cuda.Device(0).use()
    before = state()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(THREADS) as pool:
        assert all(list(pool.map(work_or_release_the_others, range(THREADS))))
    assert not changes(before)
