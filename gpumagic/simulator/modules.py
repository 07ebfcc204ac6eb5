"""Loaded code: modules, their variables in a GPU's memory, and their functions."""

import ctypes
import functools
import mmap
import struct
from collections.abc import Callable

from . import compilers, executor, images, status
from .devices import MAX_SHARED_BYTES, MAX_THREADS
from .launcher import Execution, say
from .memory import Region
from .model import Machine
from .native import Pointer
from .status import Refusal

_INVALID_IMAGE, _OUT_OF_RESOURCES = 200, 701
_REGISTERS_PER_BLOCK = 65536
# By CUfunction_attribute.
_MOST_THREADS, _SHARED, _REGISTERS, _PTX_VERSION, _BINARY_VERSION, MOST_DYNAMIC = 0, 1, 4, 5, 6, 8
# A widened load may reach this far past an allocation's last byte.
_GRANULE = 16


class Code:
    """An image that was given to the driver. A fatbin cannot be read, and has neither part."""

    def __init__(self, image: bytes) -> None:
        self.cubin: images.Cubin | None = None
        self._image = image
        self._ptx: str | None = None
        if image.startswith(images.ELF):
            self.cubin = images.Cubin(image)
        elif b".version" in image:
            self._ptx = image.decode(errors="replace").rstrip("\0")
            self.cubin = images.Cubin(compilers.assemble(self._ptx))
        elif not image.startswith(images.FATBIN):
            raise Refusal(_INVALID_IMAGE)

    @functools.cached_property
    def ptx(self) -> executor.Module | None:
        text = self._ptx or (self.cubin and compilers.ptx_of(self._image))
        return executor.Module(text) if text else None

    def kernel(self, name: str) -> images.KernelInfo:
        info = self.cubin.kernel(name) if self.cubin else images.KernelInfo([])
        if info is None:
            raise Refusal(status.NOT_FOUND)
        return info


class Module:
    """Code in one GPU's context, with its own copy of the variables."""

    def __init__(self, machine: Machine, code: Code, device: int) -> None:
        self.machine = machine
        self.code = code
        self.device = device
        self.functions: dict[str, Function] = {}
        self._region: Region | None = None

    @property
    def variables(self) -> int:
        """The address of the variables, which are put in memory when they are first needed."""
        ptx = self.code.ptx
        if self._region is None and ptx and ptx.size:
            pages = mmap.mmap(-1, ptx.size, flags=mmap.MAP_PRIVATE)
            start = ctypes.addressof(ctypes.c_byte.from_buffer(pages))
            pages.write(ptx.initial_bytes(start))
            self._region = Region(start, ptx.size, self.device, pages)
            self.machine.memory.add(self._region)
        return self._region.start if self._region else 0

    def variable(self, name: str) -> tuple[int, int]:
        """Returns a variable's address and size."""
        if (ptx := self.code.ptx) is None:
            raise Refusal(self.machine.lack("a variable of a module without PTX"))
        if name not in ptx.offsets:
            raise Refusal(status.NOT_FOUND)
        return self.variables + ptx.offsets[name], ptx.variables[name].size

    def function(self, name: str) -> "Function":
        if name not in self.functions:
            self.functions[name] = Function(self, name)
        return self.functions[name]

    def unload(self) -> None:
        # Work that was queued before the unloading may still need the variables.
        if self._region and not self.machine.scheduler.outstanding(self.device):
            self.machine.memory.remove(self._region)


class Function:
    """A kernel in one context."""

    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.name = name
        self.handle = next(module.machine.scheduler.handles)
        self.info = module.code.kernel(name)
        # Registers go to warps in eights, and warps to a block in fours.
        warps = _REGISTERS_PER_BLOCK // 32 // max(8, self.info.registers + -self.info.registers % 8)
        self.attributes = {
            _MOST_THREADS: min(warps // 4 * 4 * 32, self.info.most_threads or MAX_THREADS),
            _SHARED: self.info.shared,
            _REGISTERS: self.info.registers,
            _PTX_VERSION: 90,
            _BINARY_VERSION: 90,
            MOST_DYNAMIC: MAX_SHARED_BYTES - self.info.shared,
        }
        self._compiled: executor.Kernel | None = None
        if ptx := module.code.ptx:
            try:
                self._compiled = executor.Kernel(ptx, name)
            except executor.UnsupportedError as error:
                say(f"kernel {name} is refused, since it needs {error}")
                raise Refusal(module.machine.lack(str(error))) from None

    def set_attribute(self, key: int, value: int) -> None:
        too_much = key == MOST_DYNAMIC and not 0 <= value <= MAX_SHARED_BYTES - self.info.shared
        if key < MOST_DYNAMIC or too_much:
            raise Refusal(status.INVALID_VALUE)
        self.attributes[key] = value

    def check(self, shape: executor.Shape) -> None:
        """Raises the refusal of a launch that exceeds the kernel's own limits."""
        if (
            shape.threads > (self.info.most_threads or MAX_THREADS)
            or self.info.required_block not in (None, shape.block)
            or shape.shared > self.attributes[MOST_DYNAMIC]
        ):
            raise Refusal(status.INVALID_VALUE)
        if shape.threads > self.attributes[_MOST_THREADS]:
            raise Refusal(_OUT_OF_RESOURCES)

    def pack(self, arguments: Pointer) -> bytes:
        """Returns the parameters' bytes, from an array of pointers to their values."""
        parameters = self.info.parameters
        if parameters and not arguments.address:
            raise Refusal(status.INVALID_VALUE)
        packed = bytearray(sum(parameters[-1]) if parameters else 0)
        places = arguments.read(f"{len(parameters)}P") if parameters else ()
        for place, (offset, size) in zip(places, parameters, strict=True):
            struct.pack_into(f"{size}s", packed, offset, ctypes.string_at(place, size))
        return bytes(packed)

    def executions(
        self, shape: executor.Shape, packed: bytes
    ) -> Callable[[bool], Execution] | None:
        """Returns what makes a run of this launch, or None if the kernel has no PTX to run."""
        machine = self.module.machine
        if self._compiled is None:
            return None

        def memory() -> tuple[list[tuple[int, int]], object]:
            regions = machine.memory.regions
            ends = ((each.start, each.start + each.size) for each in regions)
            return [(start, end + -end % _GRANULE) for start, end in ends], regions

        variables = self.module.variables
        seed = machine.thread_order
        return functools.partial(
            executor.Run, self._compiled, shape, packed, variables, memory, seed
        )
