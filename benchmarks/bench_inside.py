"""What --check and --races add to a launch and to its code. The simulator gives no GPU time."""

import statistics
import struct
import tempfile
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from harness import NotMeasuredError, in_child, simulator_environment, timed

import gpumagic
from gpumagic import ptx

LIBRARIES = {"cupy": "cupy", "numba": "numba_cuda", "triton": "triton"}
INSTRUCTION_BYTES = 16


def _instructions(text: str, entry: str) -> int:
    """Returns the length of a kernel's SASS for sm_90, with the functions that gpumagic adds."""
    link = import_module("cuda.bindings.nvjitlink")
    handle = link.create(1, ["-arch=sm_90a" if "sm_90a" in text else "-arch=sm_90"])
    code = text.rstrip("\0").encode() + b"\0"
    link.add_data(handle, link.InputType.PTX, code, len(code), "kernel.ptx")
    link.complete(handle)
    cubin = bytearray(link.get_linked_cubin_size(handle))
    link.get_linked_cubin(handle, cubin)
    link.destroy(handle)
    start, step, count, strings = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    sections = [struct.unpack_from("<I20xQQ", cubin, start + n * step) for n in range(count)]
    wanted, names = (f".text.{entry}\0".encode(), b".text.gpumagic_"), sections[strings][1]
    size = sum(size for name, _, size in sections if cubin.startswith(wanted, names + name))
    return int(size) // INSTRUCTION_BYTES


def launch_each(library: str) -> list[tuple[float, int, float, float]]:
    """Returns each typical kernel's added seconds and driver calls, and its two growths."""
    gpumagic.watch()
    warnings.filterwarnings("ignore", ".*Grid size")  # Numba's, for these small launches
    machine, typical = import_module("testbed").machine, import_module("typical")
    instrument, texts, rows = ptx.instrument, [], []

    def noting(text: str, entry: str, options: Any) -> ptx.Instrumented:
        made = instrument(text, entry, options)
        texts.append(((text, entry), (made.text, entry)))
        return made

    def calls(run: Any) -> Any:
        machine.calls.clear()
        run()
        del machine.calls["cuStreamQuery"]
        return machine.calls.copy()

    ptx.instrument = noting  # type: ignore[assignment]
    kernels = import_module(f"typical_{library}")
    for name, case in typical.CASES.items():
        launch = kernels.launcher(name, False, case.grid, case.block)
        first, second = (
            [kernels.to_gpu(each) for each in (*case.inputs, case.answer)] for _ in range(2)
        )
        runs = [lambda f=launch, a=each, n=case.n: f(*a, n=n) for each in (first, second)]  # type: ignore[misc]
        runs[0]()
        plain = calls(runs[1])
        with gpumagic.device(0, check=True):
            seconds = timed(runs[0])
            added = (calls(runs[1]) - plain).total()
        before, after = (_instructions(*each) for each in texts[-1])
        with gpumagic.device(0, races=True):
            runs[0]()
        rows.append((seconds, added, after / before, _instructions(*texts[-1][1]) / after))
    return rows


def measure() -> Iterator[str]:
    if not (present := [name for name, module in LIBRARIES.items() if find_spec(module)]):
        raise NotMeasuredError("it needs CuPy, Numba-CUDA or Triton")
    for library in present:
        with tempfile.TemporaryDirectory() as cache:  # so that the assembler really runs
            env = simulator_environment(1) | {"CUDA_CACHE_PATH": cache}
            # A first run fills the simulator's cache, so that its C compiler is not timed.
            in_child(launch_each, library, env=env)
            rows = in_child(launch_each, library, env=env)
        seconds, calls, growth, with_races = zip(*rows, strict=True)
        yield (
            f"{library}, {len(seconds)} kernels: a first launch takes at most {max(seconds):.2f} s "
            f"(goal: under 1), a later one {max(calls)} more driver calls (8), and the median copy "
            f"has {statistics.median(growth):.1f} times the SASS instructions (3.5), "
            f"and under --races {statistics.median(with_races):.1f} times as many again (4)"
        )
