"""Instrumented kernels: made once, loaded, given their bounds, and read."""

import collections
import contextlib
import ctypes
import re
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from .. import ptx
from ..backends.cuda import contexts, detect, driver
from ..core import codes, resets
from ..core.errors import LaunchError
from ..core.polling import poll
from ..core.stream import Stream
from ..core.symbols import demangled
from ..libraries import recognise
from ..libraries.substitution import CompiledKernel, Handles, Program
from ..session import session
from . import shadow_memory

_MOST_KERNELS = 256
_REGISTERS_PER_BLOCK, _MOST_REGISTERS = 65536, 255
_NON_BLOCKING = 1
_STOP_SECONDS = 5.0
_DYNAMIC_SHARED = "MAX_DYNAMIC_SHARED_SIZE_BYTES"
# A compiler numbers these afresh each time, and nothing writes to them.
_COMPILERS_OWN = re.compile(r"\$|_\$_|__(unnamed|cudart|const)|_cudapy_|(assert|printf)[A-Z]\w*_\d")


@contextlib.contextmanager
def _in_context_of(gpu: int) -> Iterator[None]:
    # CuPy gives a new thread its context only once, so it must not find one that goes away again.
    if not contexts.current():
        contexts.make_current(contexts.primary(gpu))
    with contexts.bound(gpu), driver.relaxed():
        yield


def _for_this_context(handles: Handles) -> Handles:
    """Returns the current context's module and function for a library and its kernel."""
    if not handles.is_library:
        return handles
    module = driver.call("cuLibraryGetModule", handles.module)
    return Handles(int(module), int(driver.call("cuKernelGetFunction", handles.function)))


def _address(module: int, name: str) -> int | None:
    code, address, _ = driver.api().cuModuleGetGlobal(module, name.encode())
    if int(code) not in (0, codes.NOT_FOUND):
        raise driver.failure(int(code))
    return None if int(code) else int(address)


def _readable_by_driver(text: str) -> str:
    """Lowers the PTX's version to the driver's. The assembler refuses what is really newer."""
    major, minor = divmod((detect.driver_cuda_version() or 0) // 10, 100)
    # CUDA 12.6 had no PTX of its own, so from there on the two differ by one.
    version = f".version {major - 4}.{minor - (major == 12 and minor >= 6)}"
    return re.sub(r"\.version\s+\S+", version, text, count=1)


class InstrumentedKernel:
    """One loaded module. Its table and its record serve one launch at a time."""

    def __init__(self, plan: "Plan", kernel: CompiledKernel) -> None:
        self.plan = plan
        text, entry = plan.code.text, plan.program.entry
        self._own_module: int | None = None  # unless the library owns it
        if loaded := kernel.load(text, entry):
            self._handles, self.launchable = _for_this_context(loaded[0]), loaded[1]
        else:
            module = int(driver.call("cuModuleLoadData", text.encode() + b"\0"))
            self._own_module = module
            self.launchable = int(driver.call("cuModuleGetFunction", module, entry.encode()))
            self._handles = Handles(module, self.launchable)
        self._table, self._record = (
            _address(self._handles.module, n) or 0 for n in (ptx.TABLE, ptx.RECORD)
        )
        self._constants = [
            (
                _address(self._handles.module, each.name),
                _address(plan.original.module, each.name),
                each.size,
            )
            for each in plan.code.constants
        ]
        self._bounds = b""  # what the table holds
        self._shared = 0

    def registers(self) -> int:
        """Returns the registers that each of its threads needs. Its context must be current."""
        return driver.function_attribute(self._handles.function, "NUM_REGS")

    def unload(self) -> None:
        """Frees its code on the GPU. No launch of it may be running."""
        with contextlib.suppress(LaunchError), contexts.bound(self.plan.gpu), driver.relaxed():
            self.launchable = None  # a library unloads its own module with its last reference
            if self._own_module is not None:
                driver.call("cuModuleUnload", self._own_module)

    def prepare(self, kernel: CompiledKernel, stream: Stream, shadow: bytes = b"") -> None:
        """Queues the bounds of a launch, and the original's constants as they are by then."""
        if kernel.shared > self._shared:
            most = driver.function_attribute(self.plan.original.function, _DYNAMIC_SHARED)
            key = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self._handles.function, key, most)
            self._shared = most
        table = self.plan.code.table(
            {each.pointer: each.bounds for each in kernel.arrays},
            {each.pointer: each.view or each.guess or range(0) for each in kernel.arrays},
        )
        table += shadow
        if table != self._bounds:
            driver.call("cuMemcpyHtoDAsync", self._table, table, len(table), stream.handle)
            self._bounds = table
        for target, source, size in self._constants:
            driver.call("cuMemcpyDtoDAsync", target, source, size, stream.handle)

    def read(self, stream: Stream) -> bytes:
        """Returns what the finished launch has recorded, and clears the record."""
        record = bytearray(self.plan.code.record_size)
        try:
            driver.call("cuMemcpyDtoHAsync", record, self._record, len(record), stream.handle)
        finally:  # even to pageable memory a copy may still be running, and must not outlive it
            driver.call("cuStreamSynchronize", stream.handle)
        if any(record):
            driver.call("cuMemsetD8Async", self._record, 0, len(record), stream.handle)
            driver.call("cuStreamSynchronize", stream.handle)
        return bytes(record)

    def peek(self, gpu: int) -> bytes:
        """Returns what a launch that is still running has recorded so far."""
        record, side = bytearray(self.plan.code.record_size), _side_streams[gpu]
        try:
            driver.call("cuMemcpyDtoHAsync", record, self._record, len(record), side)
        finally:
            driver.call("cuStreamSynchronize", side)
        return bytes(record)

    def stop(self, stream: Stream) -> bool:
        """Ends the running launch's loops. Returns whether the kernel has ended."""
        side, flag = _side_streams[stream.device.ordinal], bytes([ptx.Stop.INTERRUPTED])
        # A copy, since a fill may be a kernel, for which a full GPU has no room.
        driver.call("cuMemcpyHtoDAsync", self._record + ptx.STOP_OFFSET, flag, len(flag), side)
        deadline = time.monotonic() + _STOP_SECONDS

        def ended() -> bool:
            return all(driver.finished("cuStreamQuery", each) for each in (side, stream.handle))

        poll(lambda: ended() or time.monotonic() > deadline)
        return ended()


@dataclass
class Plan:
    """A kernel's instrumented code, for one GPU and one pattern of arrays among its arguments."""

    program: Program
    code: ptx.Instrumented
    original: Handles
    gpu: int
    idle: list[InstrumentedKernel] = field(default_factory=list)
    last_passed: object = None  # the sizes and bounds of the last launch that was well
    has_notified: bool = False  # the user has been notified of its unchecked accesses
    is_evicted: bool = False

    def take(self, kernel: CompiledKernel) -> InstrumentedKernel:
        """Returns a kernel that no other launch is using. One not given back is dropped."""
        try:
            return self.idle.pop()
        except IndexError:
            with _in_context_of(self.gpu):
                return InstrumentedKernel(self, kernel)

    def give_back(self, kernel: InstrumentedKernel) -> None:
        """Takes back a kernel whose launch has ended, or was never made."""
        self.idle.append(kernel)
        if self.is_evicted:  # by another thread, meanwhile
            self.evict()

    def evict(self) -> None:
        """Unloads its kernels, now or as they are given back."""
        self.is_evicted = True
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop().unload()


_Key = tuple[int, tuple[Hashable, ...]]  # the GPU, and the kernel with its pattern of arrays
# Each kernel's plan, or why it has none. The most recently used comes last.
_plans: collections.OrderedDict[_Key, Plan | str] = collections.OrderedDict()
_side_streams: dict[int, int] = {}  # on which the stop flag passes a running kernel
_lock = threading.Lock()


def _key(kernel: CompiledKernel, gpu: int, races: bool) -> _Key:
    arrays = tuple((a.pointer, a.view is None, a.guess is None) for a in kernel.arrays)
    return gpu, (
        kernel.key,
        arrays,
        tuple(kernel.trusted),
        races and shadow_memory.overlapping(kernel),
    )


def plan_of(kernel: CompiledKernel, gpu: int, races: bool = False) -> Plan:
    """Returns the kernel's plan, made at its first launch. Raises CannotInstrumentError."""
    if (found := _plans.get(_key(kernel, gpu, races))) is None:
        session.once(_forget_at_the_end)
        try:
            with _in_context_of(gpu):
                found = _make(kernel, gpu, races)
        except ptx.CannotInstrumentError as error:
            found = str(error)
    remember(kernel, gpu, races, found)
    if isinstance(found, str):
        raise ptx.CannotInstrumentError(found)
    return found


def remember(kernel: CompiledKernel, gpu: int, races: bool, plan: Plan | str) -> None:
    """Keeps a kernel's plan, or why it has none, and evicts whichever plan that displaces."""
    key = _key(kernel, gpu, races)
    with _lock:
        displaced = [_plans.pop(key, None)]
        _plans[key] = plan
        if len(_plans) > _MOST_KERNELS:
            displaced.append(_plans.popitem(last=False)[1])
    for each in displaced:
        if isinstance(each, Plan) and each is not plan:
            each.evict()


def _options(kernel: CompiledKernel, original: Handles) -> ptx.Options:
    def address_of(variable: ptx.Variable) -> int | None:
        if _COMPILERS_OWN.match(variable.name):
            return None
        address = _address(original.module, variable.name)
        if address is None and (variable.space == "global" or not variable.initializer):
            name = demangled(variable.name)
            raise ptx.CannotInstrumentError(f"the variable {name} could not be found in it")
        return address

    # More registers must not keep it from any block that the original takes.
    threads = driver.function_attribute(original.function, "MAX_THREADS_PER_BLOCK")
    registers = min(_MOST_REGISTERS, _REGISTERS_PER_BLOCK // (threads + -threads % 128) // 8 * 8)
    if kernel.cooperative:  # all its blocks must fit at once, as the original's do
        registers = max(32, driver.function_attribute(original.function, "NUM_REGS"))
    return ptx.Options(
        pointers=[each.pointer for each in kernel.arrays],
        trusted=kernel.trusted,
        views=[each.pointer for each in kernel.arrays if each.view is not None],
        guesses=[each.pointer for each in kernel.arrays if each.guess is not None],
        trust_shared=kernel.owns_shared_memory,
        address_of=address_of,
        registers=registers,
    )


def _make(kernel: CompiledKernel, gpu: int, races: bool) -> Plan:
    # Another pattern of arrays needs other tests, but no other compile.
    same = (p for (at, key), p in list(_plans.items()) if at == gpu and key[0] == kernel.key)
    program = next((p.program for p in same if isinstance(p, Plan)), None) or kernel.program()
    original = _for_this_context(kernel.original())
    options = _options(kernel, original)
    if races:
        options = replace(options, races=True, overlapping=shadow_memory.overlapping(kernel))
    if gpu not in _side_streams:
        _side_streams[gpu] = int(driver.call("cuStreamCreate", _NON_BLOCKING))
    text, lowered = program.ptx, False
    while True:
        plan = Plan(program, ptx.instrument(text, program.entry, options), original, gpu)
        try:
            plan.idle.append(InstrumentedKernel(plan, kernel))
            break
        except Exception as error:
            code = recognise.cuda_code(error)
            if not code or code in codes.FATAL:
                raise
        if code == codes.PTX_TOO_NEW and not lowered:
            text, lowered = _readable_by_driver(text), True
        elif code == codes.INVALID_PTX and options.table_space == "const":
            options = replace(options, table_space="global")  # its constant memory may be full
        else:
            raise ptx.CannotInstrumentError(
                f"the driver refused the instrumented code: {codes.headline(code)}"
            )
    # CuPy would shrink the grid without a word, if fewer blocks fitted on the GPU.
    if kernel.cooperative and plan.idle[0].registers() > (options.registers or _MOST_REGISTERS):
        plan.evict()
        raise ptx.CannotInstrumentError("checking needs too many registers for a cooperative grid")
    return plan


def _forget(gpu: int) -> None:
    _side_streams.pop(gpu, None)
    for key in [key for key in list(_plans) if key[0] == gpu]:
        # Never freed: a module's destructor would unload what the reset has destroyed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_plans.pop(key, None)))


def _evict_all() -> None:
    for gpu in {gpu for gpu, _ in list(_plans)}:
        contexts.notice_reset(gpu)
    while _plans:
        if isinstance(plan := _plans.popitem()[1], Plan):
            plan.evict()


def _forget_at_the_end() -> None:
    session.undo.callback(_evict_all)


resets.forget.append(_forget)
