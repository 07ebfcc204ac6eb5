"""Under --check a launch that goes wrong ends as a whole, and its threads leave together."""

import os
import signal
import threading

import numpy as np
import pytest

import gpumagic as gm
from gpumagic.checks import inside, instrumented

HELPERS = r"""
#define COUNTED asm volatile("bar.sync 1, 64;")
__device__ void whole_warp(volatile int* out) {
    __shared__ __align__(16) int tile[32];
    int value;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(value) : "r"((unsigned)__cvta_generic_to_shared(tile)));
    if (value == 12345) *out = 1;
}"""
WAIT = "if (!t) while (!x[0]);"
# Each is correct for n = 1. With n = 0, thread 32 or the warp that it begins goes wrong.
WRONG = {
    "a thread waits for an assert": (f"if (t == 32) {{ assert(n); x[0] = 1; }} {WAIT}", "assert"),
    "for a trap": (f"if (t == 32) {{ if (!n) __trap(); x[0] = 1; }} {WAIT}", "traps"),
    "for a skipped write": (f"if (t == 32) x[99 - 99 * n] = 1; {WAIT}", "writes x"),
    "a lane fails before ldmatrix": ("assert(n || t != 32); whole_warp(x + 1);", "assert"),
    "a lane leaves a loop with ldmatrix": (
        "for (int i = 0; i < 3000; i++) { if (t == 32) x[99 - 99 * n] = i; whole_warp(x + 1); }",
        "writes x",
    ),
    "a warp fails before a counted barrier": ("assert(n || t < 32); COUNTED;", "assert"),
    "an assert guards a loop with one": (
        "assert(n || t < 32); for (int i = 0; i < 9; i += n) { x[1] = i; COUNTED; }",
        "assert",
    ),
    "a warp traps before one": ("if (!n && t >= 32) __trap(); COUNTED;", "traps"),
    "a warp leaves a loop with one": (
        "for (int i = 0; i < 3000 + n; i++) { if (t >= 32) x[99 - 99 * n] = i; COUNTED; }",
        "writes x",
    ),
    "a block leaves an endless loop with one": (
        "do { if (t >= 32) x[99 - 99 * n] = 1; __syncthreads(); COUNTED; } while (!x[0]);",
        "writes x",
    ),
}


@pytest.fixture
def make(cp):
    gm.watch(check=True)

    def make(body, attributes="", **options):
        head = f'extern "C" __global__ void {attributes} k(volatile int* x, int n)'
        groups = "#include <cooperative_groups.h>" if options else ""
        source = f"{groups}{HELPERS}\n{head} {{\nint t = threadIdx.x;\n{body}\n}}"
        return cp.RawKernel(source, "k", **options)

    return make


@pytest.mark.parametrize(("body", "said"), WRONG.values(), ids=WRONG)
def test_the_launch_ends_and_its_first_fault_is_reported(cp, make, body, said):
    kernel = make(body)
    with pytest.raises(gm.LaunchError, match=said) as raised:
        kernel((1,), (64,), (cp.zeros(2, "i"), np.int32(0)))
    assert "by thread (32, 0, 0)" in str(raised.value) and not raised.value.sticky
    kernel((1,), (64,), (cp.zeros(2, "i"), np.int32(1)))


@pytest.mark.parametrize(
    "loop",
    [
        "while (!x[0]) whole_warp(x + 1);",
        "if (t == 3) while (!x[0]);\nwhole_warp(x + 1);",
        "while (!x[0]) { __syncthreads(); COUNTED; }",
        "COUNTED; while (!x[0]);",
    ],
)
def test_an_interrupt_stops_a_loop_beside_instructions_that_need_company(cp, make, loop):
    kernel, x = make(loop), cp.ones(2, "i")
    kernel((1,), (64,), (x, np.int32(0)))
    x.fill(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt, match="was stopped in a loop"):
        kernel((1,), (64,), (x, np.int32(0)))
    assert x.get().tolist() == [0, 0]


def test_the_simulator_refuses_an_instruction_of_a_warp_that_has_lost_a_lane(cp, machine):
    source = (
        f'{HELPERS}\nextern "C" __global__ void k(int* x) {{ if (threadIdx.x) whole_warp(x); }}'
    )
    cp.RawKernel(source, "k")((1,), (32,), (cp.zeros(1, "i"),))
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="IllegalInstruction"):
        cp.cuda.Device().synchronize()


STENCIL = """
auto grid = cooperative_groups::this_grid();
for (int step = 0; step < n; step++) {
    for (int i = grid.thread_rank() + n; i < n * n - n; i += grid.size())
        x[i] = x[i - 1] + x[i + 1] + x[i - n] + x[i + n] + x[i % n] * x[i / n];
    grid.sync();
}"""


@pytest.mark.parametrize("bounds", ["", "__launch_bounds__(256)", "__launch_bounds__(256, 2)"])
def test_a_cooperative_kernel_needs_no_more_registers(cp, make, bounds):
    kernel = make(STENCIL, bounds, enable_cooperative_groups=True)
    kernel((1,), (256,), (cp.zeros(16, "i"), np.int32(4)))
    (plan,) = instrumented._plans.values()
    assert plan.idle[0].registers() <= max(32, kernel.num_regs)


@pytest.mark.parametrize("has_watchdog", [False, True])
def test_a_display_gpu_gets_an_earlier_notice(cp, make, machine, monkeypatch, capsys, has_watchdog):
    machine.gpus[0].has_watchdog = has_watchdog
    monkeypatch.setattr(inside, "NOTICE_SECONDS_WITH_A_WATCHDOG", 0.05)
    cp.RawKernel('extern "C" __global__ void spin_300() {}', "spin_300")((1,), (1,), ())
    assert ("its watchdog ends a kernel" in capsys.readouterr().err) == has_watchdog
