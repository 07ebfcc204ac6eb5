"""Makes docs/panel.png in a real JupyterLab, with CuPy on the tests' stand-in driver.

Run it with the test environment's Python. It needs Chromium.
"""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import stand_in  # noqa: E402
from lab import running_lab, whats_missing  # noqa: E402

SETUP = """\
%load_ext gpumagic
import cupy as cp
import gpumagic

scale = cp.RawKernel(
    'extern "C" __global__ void scale(float *x, long long n) { x[n + threadIdx.x] *= 2; }', "scale"
)
n, blocks = 1 << 30, 1 << 22
with gpumagic.device(0, stream="load"):
    batches = cp.empty(9 << 28, cp.float32)"""
FAULT = """\
%%device 1 --stream train
x = cp.empty(n, cp.float32)
with gpumagic.annotate("batch 12"):
    gpumagic.launch(scale, (blocks,), (256,), (x, n))"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=ROOT / "docs" / "panel.png")
    parser.add_argument("--theme", default="JupyterLab Light")
    options = parser.parse_args()
    if reason := whats_missing():
        sys.exit(f"The screenshot {reason}.")
    env = stand_in.environment(2, STAND_IN_FAULTS="scale=700")
    with running_lab(env) as lab, lab.notebook(width=1200, height=1800, scale=2) as tab:
        tab.set_theme(options.theme)
        for cell in (SETUP, "%gpu panel", FAULT):
            tab.run(cell)
        tab.page.wait_for_selector(".gpumagic-error")
        tab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
        tab.page.wait_for_timeout(1000)  # the last of the panel's updates
        first, last = (tab.page.locator(".jp-Cell").nth(i).bounding_box() for i in (1, 2))
        clip = first | {"height": last["y"] + last["height"] - first["y"] + 3}
        tab.page.screenshot(path=options.output, clip=clip)


if __name__ == "__main__":
    main()
