"""The lines that PyTorch's CUDA_KERNEL_ASSERT_PRINTF writes to stdout go into the report."""

import os

import pytest

from gpumagic.faults import output
from notebook import extension_loaded
from shells import KERNELS

# The format is that of torch/headeronly/macros/Macros.h.
SOURCE = r"""
extern "C" __global__ void fault_710_verbose() {
    int i = threadIdx.x;
    printf("[CUDA_KERNEL_ASSERT] " __FILE__ ":6: %s: block: [0,0,0], thread: [%d,0,0]: "
           "Assertion failed: `i < 0`: but i is %d\n", __func__, i, i);
    assert(i < 0);
}
"""
SETUP = f"""{KERNELS}
import ctypes, time
x, fails = cp.zeros(3), cp.RawKernel({SOURCE!r}, "fault_710_verbose")
def train():
    ctypes.CDLL(None).puts(b"an ordinary line")
    fails((1,), (64,), ())
    cp.cuda.Device().synchronize()
"""
LINE = (
    "[CUDA_KERNEL_ASSERT] /src/Gather.cu:{}: gather: block: [0,0,0], thread: [{},0,0]: "
    "Assertion failed: `ind < size`: got index = {}\n"
)


@pytest.fixture
def notebook(cp, child_env):
    with extension_loaded(child_env(), SETUP) as notebook:
        yield notebook


@pytest.mark.unforked
@pytest.mark.parametrize("header", ["", "%%device 0\n", "%%device 0 --isolate\n"])
def test_the_report_has_the_assert_once_with_its_message(notebook, header):
    result = notebook.run(f"{header}train()")
    shown = result.text + notebook.run("time.sleep(0.3)").text
    assert "CUDA_KERNEL_ASSERT" not in shown and "an ordinary line" in shown
    assert shown.count("i < 0") == shown.count("but i is") == 1
    assert "`i < 0` failed in 64 GPU threads" in result.traceback
    assert "One of them says: but i is" in result.traceback


@pytest.mark.unforked
def test_one_that_nobody_reports_is_shown_once(notebook):
    shown = notebook.run("try: train()\nexcept RuntimeError: time.sleep(0.5)").text
    shown += notebook.run("ctypes.CDLL(None).fflush(None); time.sleep(0.3)").text
    assert shown.count("i < 0") == shown.count("but i is") == 1
    assert "failed in 64 GPU threads" in shown


def test_lines_are_folded_wherever_a_write_ends_and_other_text_is_kept():
    text = "[1, 2]\nno newline" + "".join(LINE.format(19 + t // 2, t, 100 + t) for t in range(3))
    text += "[CUDA_KERNEL_ASSERT] of another kind\n[CUDA"
    for cut in range(1, len(text)):
        shown = []
        output._attach("test", {1: shown.append})
        for piece in (text[:cut], text[cut:]):
            os.write(1, piece.encode())
            output.flush()
        folded = output.take_asserts()
        output.detach("test")
        assert "".join(shown) == "[1, 2]\nno newline[CUDA_KERNEL_ASSERT] of another kind\n[CUDA"
        assert folded == [
            "Assertion `ind < size` failed in 2 GPU threads, at Gather.cu:19. "
            "One of them says: got index = 100",
            "Assertion `ind < size` failed in 1 GPU thread, at Gather.cu:20. "
            "It says: got index = 102",
        ]
