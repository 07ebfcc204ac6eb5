"""What guards ask of the driver, and how long they take on a real GPU."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

from comparison import Comparison
from harness import (
    NotMeasuredError,
    cell,
    has_gpu,
    in_child,
    interleaved,
    quiet_shell,
    simulator_environment,
)

import gpumagic

CELL = "%%device 1 --stream s"
GUARDS, CUPY = "DeviceGuard + StreamGuard", "CuPy's `with Device, Stream`"
ROUNDS = 2000


def blocks(index: int) -> dict[str, Callable[[], None]]:
    import cupy

    ours = gpumagic.stream("s", device=index)
    with cupy.cuda.Device(index):
        theirs = cupy.cuda.Stream()

    def guards() -> None:
        with gpumagic.DeviceGuard(index), gpumagic.StreamGuard(ours):
            pass

    def cupys_own() -> None:
        with cupy.cuda.Device(index), theirs:
            pass

    return {GUARDS: guards, CUPY: cupys_own}


def warm_calls(call: Callable[[], None]) -> int:
    from testbed import machine

    call()
    before = machine.calls.total()
    call()
    return machine.calls.total() - before


def count_calls() -> dict[str, int]:
    import cupy

    with quiet_shell() as shell:
        shell.run_line_magic("load_ext", "gpumagic")
        guarded = cell(shell, f"{CELL}\nx = 1")
        counts = {"has no context": warm_calls(guarded)}
        cupy.empty(1)
        counts["has a context"] = warm_calls(guarded)
    return counts | {name: warm_calls(block) for name, block in blocks(1).items()}


def time_blocks() -> dict[str, list[float]]:
    import cupy

    cupy.empty(1)
    return interleaved(blocks(min(1, gpumagic.device_count() - 1)), ROUNDS)


def measure() -> Iterator[Comparison | str]:
    if not find_spec("cupy"):
        raise NotMeasuredError("CuPy is not installed")
    if has_gpu():
        seconds = in_child(time_blocks)
        yield Comparison(f"{GUARDS}, on a real GPU", seconds[GUARDS], CUPY, seconds[CUPY])
    else:
        yield f"{GUARDS}, time: not measured, as there is no real GPU here"
    counts = in_child(count_calls, env=simulator_environment(2))
    calls = "driver calls, counted on the simulator"
    yield f"{GUARDS}: {counts[GUARDS]} {calls}, against {counts[CUPY]} for {CUPY}"
    for state in ("has a context", "has no context"):
        goal = "" if state == "has a context" else "; goal: at most 25"
        yield f"{CELL}, one statement, GPU 0 {state}: {counts[state]} {calls}{goal}"
