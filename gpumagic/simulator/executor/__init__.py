"""Runs PTX on the CPU, by translating each kernel to C. It knows nothing of the driver.

A block's threads take turns, and give way at barriers, warp-wide instructions, volatile accesses
and long loops. Blocks run one after another, unless the launch is cooperative. So there are no
races within a kernel, and approximate instructions give the C library's exact results.
"""

from .parsing import Module, UnsupportedError
from .running import Kernel, Run, Shape

__all__ = ["Kernel", "Module", "Run", "Shape", "UnsupportedError"]
