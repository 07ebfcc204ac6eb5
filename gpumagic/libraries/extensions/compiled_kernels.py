"""An extension's compiled kernel: its PTX, and the arrays that its parameters point into."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...ptx import Pointer
from .. import signature
from ..allocations import Allocations
from ..substitution import CompiledKernel, Handles, KernelArray, Program, Substitution

_WORD = 8


@dataclass
class _Compiled(CompiledKernel):
    """A kernel whose `key` is a `launches.Kernel`."""

    key: Any

    def program(self) -> Program:
        program: Program = self.key.build.program(self.key.symbol)
        return program

    def original(self) -> Handles:
        return Handles(self.key.module, self.key.function)


def _arrays(launch: Any, known: Allocations) -> Iterator[KernelArray]:
    """Yields an array for each word of the parameters that is an address, also inside a struct."""
    symbol, values = launch.kernel.symbol, launch.parameters()
    source = launch.kernel.build.program(symbol).source
    names = signature.names(source, launch.name, len(values))
    types = signature.of_symbol(symbol, source, launch.name) or signature.read(source, symbol)
    for position, value in enumerate(values):
        parameter = types[position] if types else None
        if parameter and not parameter.stars and parameter.type.kind != "V":
            continue
        is_an_accessor = parameter and "Accessor" in parameter.spelling
        is_a_struct = len(value) > _WORD and not is_an_accessor
        is_a_pointer = parameter and parameter.stars
        for offset in range(0, len(value) - _WORD + 1, _WORD):
            (address,) = struct.unpack_from("Q", value, offset)
            pointer, name = Pointer(position, offset), names[position] or f"argument {position + 1}"
            if is_a_struct:
                name = f"the pointer at byte {offset} of {name}"
            if array := known.array_at(address, pointer, name):
                size = parameter and parameter.element_size
                yield array.counted_in("", size) if size else array
            elif is_a_pointer and not address:
                yield KernelArray(pointer, name, is_null=True)
            elif is_a_pointer or (is_an_accessor and offset == 0):
                yield from filter(None, [known.host_array_at(address, pointer, name)])


def of_launch(launch: Any, substitution: Substitution) -> CompiledKernel:
    return _Compiled(
        name=launch.name,
        key=launch.kernel,
        arrays=list(_arrays(launch, Allocations(substitution))),
        trusted=[],
        grid=launch.sizes.grid,
        block=launch.sizes.block,
        shared=launch.sizes.shared,
        cooperative=launch.is_cooperative,
    )
