"""The driver's copies and fills. Those without a stream use the legacy one."""

import struct

from .model import Machine
from .native import Function, Pointer, Unsigned
from .status import Refusal

_HOST, _ARRAY = 1, 3  # of CUmemorytype


class CopyCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.memory = machine.memory

    def _copy(self, target: int, source: int, size: int, stream: int, wait: bool = False) -> None:
        self.machine.devices.current()
        self.memory.copy(
            target, source, size, stream, wait, self.machine.quirks.pageable_copies_lag
        )

    def cuMemcpy(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, 0, wait=True)

    def cuMemcpyAsync(self, target: int, source: int, size: int, stream: int) -> None:
        self._copy(target, source, size, stream)

    def cuMemcpyPeer(self, target: int, to: int, source: int, of: int, size: int) -> None:
        self.memory.copy(target, source, size, 0)

    def cuMemcpyPeerAsync(
        self, target: int, to: int, source: int, of: int, size: int, stream: int
    ) -> None:
        self.memory.copy(target, source, size, stream)

    def cuMemcpy2D(self, plan: Pointer) -> None:
        self._copy_rows(plan, 0, wait=True)

    def cuMemcpy2DAsync(self, plan: Pointer, stream: int) -> None:
        self._copy_rows(plan, stream, wait=False)

    def _copy_rows(self, plan: Pointer, stream: int, wait: bool) -> None:
        fields = plan.read("NNiPPPN" * 2 + "NN")
        width, height = fields[14:]
        sides = []
        for x, y, kind, host, device, _, pitch in (fields[:7], fields[7:14]):
            if kind == _ARRAY:
                raise Refusal(self.machine.lack("cuMemcpy2D(array)"))
            start = (host if kind == _HOST else device) + x
            sides.append([start + (y + row) * pitch for row in range(height)])
        for source, target in zip(*sides, strict=True):
            self._copy(target, source, width, stream, wait)

    def fills(self) -> dict[str, Function]:
        """cuMemsetD8 to cuMemsetD2D32Async, by name."""
        return self._fills("B") | self._fills("H") | self._fills("I")

    def _fills(self, layout: str) -> dict[str, Function]:
        bits = 8 * struct.calcsize(layout)

        def line_async(target: int, value: Unsigned, count: int, stream: int) -> None:
            self.machine.devices.current()
            self.memory.fill(target, struct.pack(layout, value % 2**bits), count, stream)

        def line(target: int, value: Unsigned, count: int) -> None:
            line_async(target, value, count, 0)

        def rows_async(
            target: int, pitch: int, value: Unsigned, width: int, height: int, stream: int
        ) -> None:
            for row in range(height):
                line_async(target + row * pitch, value, width, stream)

        def rows(target: int, pitch: int, value: Unsigned, width: int, height: int) -> None:
            rows_async(target, pitch, value, width, height, 0)

        return {
            f"cuMemsetD{bits}": line,
            f"cuMemsetD{bits}Async": line_async,
            f"cuMemsetD2D{bits}": rows,
            f"cuMemsetD2D{bits}Async": rows_async,
        }
