"""Makes the manual's pictures in a real JupyterLab, with CuPy on the simulator.

Run it with the test environment's Python. It needs Chromium.
"""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests" / "support")]

import testbed  # noqa: E402
from lab import Tab, running_lab, whats_missing  # noqa: E402

SETUP = """\
%load_ext gpumagic
import os
import cupy as cp
import gpumagic, sample_kernels as kernels, testbed
from gpumagic.simulator import sensors

sensors.start(testbed.machine)
scale = cp.RawKernel(
    'extern "C" __global__ void scale(float *x, long long n) { x[n + threadIdx.x] *= 2; }', "scale"
)
decode, step, score = kernels.spin(3000), kernels.spin(4000), kernels.spin(2000)
for kernel in (scale, decode, step, score):
    kernel.compile()
n, blocks, one = 1 << 30, 1 << 22, ((1,), (1,), ())
offset = 1 << 50  # far beyond every allocation
testbed.machine.gpus[1].others = {os.getppid(): 5 << 29}"""
FUNCTIONS = """\
def rescale(x):
    scale((blocks,), (256,), (x, offset))

def train(x):
    score(*one)
    rescale(x)"""
# Each cell, and the seconds until the next.
CELLS = [
    ("%%device 0 --stream load\nbatches = cp.empty(6 << 28, cp.float32)\nscore(*one)", 0.5),
    ("%%device 0 --stream load --async\ncp.empty(3 << 28, cp.float32)\ndecode(*one)", 1),
    ("%%device 1 --stream train --priority high --async\nx = cp.empty(n, 'f')\nstep(*one)", 1),
    ("%%device 0 --stream eval --async --after load\nscore(*one)", 4),
]
FAULT = "%%device 1 --stream train\ntrain(x)"

RACY_KERNEL = """\
%load_ext gpumagic
import cupy as cp

reverse = cp.RawKernel(r'''
extern "C" __global__ void reverse(const float* x, float* out) {
    __shared__ float tile[64];
    int t = threadIdx.x;
    tile[t] = x[t];
    out[t] = tile[63 - t];
}''', "reverse")
x, out = cp.arange(64, dtype="f"), cp.zeros(64, dtype="f")"""
RACE = "%%device 0 --races\nreverse((1,), (64,), (x, out))"


def play(tab: Tab) -> None:
    tab.run(SETUP)
    tab.run(FUNCTIONS)
    tab.run("%gpu panel")
    tab.page.wait_for_selector(".gpumagic-panel")
    for cell, pause in CELLS:
        tab.run(cell)
        tab.page.wait_for_timeout(pause * 1000)
    tab.run("%%device 1 --stream train\nstep((1,), (4096,), ())")
    tab.run(FAULT)
    tab.page.wait_for_selector(".gpumagic-fatal")
    tab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
    tab.page.wait_for_timeout(600)  # the last of the panel's updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "docs")
    parser.add_argument("--theme", default="JupyterLab Light")
    options = parser.parse_args()
    if reason := whats_missing():
        sys.exit(f"The screenshot {reason}.")
    env = testbed.environment(2, early=True)
    with running_lab(env) as lab:
        with lab.notebook(width=1340, height=2400, scale=2) as tab:
            tab.set_theme(options.theme)
            play(tab)
            tab.page.locator(".gpumagic-panel").screenshot(path=options.folder / "panel.png")
        with lab.notebook(width=1200, height=1400, scale=2) as tab:
            tab.set_theme(options.theme)
            tab.run(RACY_KERNEL)
            tab.run(RACE)
            tab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
            cell = tab.page.locator(".jp-Cell", has_text="RaceError")
            cell.screenshot(path=options.folder / "report.png")


if __name__ == "__main__":
    main()
