"""NCCL for CuPy, for the ranks of one process. Collectives compute real values, in stream order.

A collective runs once every rank's stream has reached it, and holds all of them until then.
Where NCCL would hang, as on a group that lacks a rank, this answers "invalid usage".
With SIMULATOR_NO_NCCL=1 in the environment the library is absent.
"""

import ctypes
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from . import native
from .model import Machine
from .native import Int, Pointer
from .status import Refusal
from .streams import Work
from .timeline import Step

CUDA_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 1, 4, 5

_TEXTS = {
    CUDA_ERROR: "unhandled cuda error",
    INVALID_ARGUMENT: "invalid argument",
    INVALID_USAGE: "invalid usage",
}
_VERSION = 22707
_TYPES = ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8")
_OPS = ("add", "multiply", "maximum", "minimum")
_NOT_MODELLED = ("CommInitRank", "CommInitRankConfig", "CommSplit", "GetUniqueId", "Recv", "Send")
_BINDING = "cupy_backends.cuda.libs.nccl"
_REAL_NAME, _OWN_NAME = "libnccl.so.2", "libnccl.sim2"  # of one length, for a file's string table


@dataclass(frozen=True)
class _Rank:
    world: int
    size: int
    number: int
    device: int


@dataclass(frozen=True)
class _Collective:
    """What every rank must agree on."""

    name: str
    count: int
    kind: int
    op: int = 0
    root: int = 0

    def bytes_of(self, rank: _Rank) -> tuple[int, int]:
        """How much that rank sends, and how much it receives."""
        part = self.count * int(_TYPES[self.kind][1])
        at_root = part if rank.number == self.root else 0
        return {
            "AllReduce": (part, part),
            "Reduce": (part, at_root),
            "Broadcast": (at_root, part),
            "AllGather": (part, part * rank.size),
            "ReduceScatter": (part * rank.size, part),
        }[self.name]


@dataclass(frozen=True)
class _Call:
    collective: _Collective
    rank: _Rank
    source: int
    target: int
    stream: int
    regions: list[object]  # keeps the buffers' pages mapped


class _Group(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.error = 0
        self.calls: list[_Call] = []


def _compute(calls: list[_Call]) -> None:
    collective = calls[0].collective
    sent = [ctypes.string_at(call.source, collective.bytes_of(call.rank)[0]) for call in calls]
    if collective.name in ("Broadcast", "AllGather"):
        whole = b"".join(sent)
    else:
        np = sys.modules["numpy"]  # loaded with CuPy
        arrays = [np.frombuffer(each, _TYPES[collective.kind]) for each in sent]
        with np.errstate(all="ignore"):
            whole = functools.reduce(getattr(np, _OPS[collective.op]), arrays).tobytes()
    for call in calls:
        size = collective.bytes_of(call.rank)[1]
        start = size * call.rank.number if collective.name == "ReduceScatter" else 0
        ctypes.memmove(call.target, whole[start : start + size], size)


class _Calls:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._ranks: dict[int, _Rank] = {}
        self._group = _Group()

    def around(self, name: str, body: Callable[[], Any]) -> Any:
        def checked() -> Any:
            if name not in ("ncclGetErrorString", "ncclGroupStart", "ncclGroupEnd"):
                self._machine.fail_if_planned(name)
            return body()

        try:
            return self._machine.call(name, checked)
        except Refusal as refusal:
            code = refusal.code if refusal.code in _TEXTS else CUDA_ERROR
            if self._group.depth:
                self._group.error = code
            return code

    def _rank(self, handle: int) -> _Rank:
        if handle not in self._ranks:
            raise Refusal(INVALID_ARGUMENT)
        return self._ranks[handle]

    def ncclGetVersion(self, out: Pointer) -> None:
        out.write("i", _VERSION)

    def ncclGetErrorString(self, code: Int) -> int:
        return native.static_text(_TEXTS.get(code, "no error"))

    def ncclCommInitAll(self, out: Pointer, size: Int, listed: Pointer) -> None:
        devices = listed.read(f"{size}i") if listed.address else range(size)
        self._machine.start_runtime()  # NCCL ends by setting the device that was current
        if size < 1 or len(set(devices)) != size:
            raise Refusal(INVALID_USAGE)
        handles = [next(self._machine.scheduler.handles) for _ in devices]
        for number, device in enumerate(devices):
            self._machine.retain_context(device)
            self._ranks[handles[number]] = _Rank(handles[0], size, number, device)
        out.write(f"{size}P", *handles)

    def ncclCommDestroy(self, comm: int) -> None:
        self._ranks.pop(comm, None)

    ncclCommAbort = ncclCommDestroy

    def ncclCommCount(self, comm: int, out: Pointer) -> None:
        out.write("i", self._rank(comm).size)

    def ncclCommCuDevice(self, comm: int, out: Pointer) -> None:
        out.write("i", self._rank(comm).device)

    def ncclCommUserRank(self, comm: int, out: Pointer) -> None:
        out.write("i", self._rank(comm).number)

    def ncclCommGetAsyncError(self, comm: int, out: Pointer) -> None:
        self._rank(comm)
        out.write("i", 0)

    def ncclGroupStart(self) -> None:
        self._group.depth += 1

    def ncclGroupEnd(self) -> None:
        if not self._group.depth:
            raise Refusal(INVALID_USAGE)
        self._group.depth -= 1
        self._launch_unless_grouped()

    def ncclAllReduce(
        self, source: int, target: int, count: int, kind: Int, op: Int, comm: int, stream: int
    ) -> None:
        self._add(_Collective("AllReduce", count, kind, op), source, target, comm, stream)

    def ncclReduce(
        self, source: int, to: int, count: int, kind: Int, op: Int, root: Int, comm: int, on: int
    ) -> None:
        self._add(_Collective("Reduce", count, kind, op, root), source, to, comm, on)

    def ncclBroadcast(
        self, source: int, target: int, count: int, kind: Int, root: Int, comm: int, stream: int
    ) -> None:
        self._add(_Collective("Broadcast", count, kind, root=root), source, target, comm, stream)

    def ncclBcast(self, data: int, count: int, kind: Int, root: Int, comm: int, on: int) -> None:
        self.ncclBroadcast(data, data, count, kind, root, comm, on)

    def ncclAllGather(
        self, source: int, target: int, count: int, kind: Int, comm: int, stream: int
    ) -> None:
        self._add(_Collective("AllGather", count, kind), source, target, comm, stream)

    def ncclReduceScatter(
        self, source: int, target: int, count: int, kind: Int, op: Int, comm: int, stream: int
    ) -> None:
        self._add(_Collective("ReduceScatter", count, kind, op), source, target, comm, stream)

    def _add(self, what: _Collective, source: int, target: int, comm: int, stream: int) -> None:
        rank = self._rank(comm)
        limits = (what.kind, len(_TYPES)), (what.op, len(_OPS)), (what.root, rank.size)
        if not all(0 <= value < limit for value, limit in limits):
            raise Refusal(INVALID_ARGUMENT)
        if stream in self._machine.streams and self._machine.streams[stream].device != rank.device:
            raise Refusal(CUDA_ERROR)
        buffers = zip((source, target), what.bytes_of(rank), strict=True)
        regions = [self._region(start, size, rank.device) for start, size in buffers if size]
        self._group.calls.append(_Call(what, rank, source, target, stream, regions))
        self._launch_unless_grouped()

    def _region(self, start: int, size: int, device: int) -> object:
        region = self._machine.memory.find(start)
        if not region or region.device != device or start + size > region.start + region.size:
            raise Refusal(INVALID_ARGUMENT)
        return region

    def _launch_unless_grouped(self) -> None:
        group = self._group
        if group.depth:
            return
        calls, error, group.calls, group.error = group.calls, group.error, [], 0
        if error:
            raise Refusal(error)
        for matched in _match(calls):
            self._machine.start_runtime()
            arrivals = [self._submit(call, Work("wait"), []) for call in matched]
            exchange = functools.cache(functools.partial(_compute, matched))  # the first runs it
            for call in matched:
                work = Work("collective", call.collective.name, effect=exchange)
                self._submit(call, work, [step for step in arrivals if isinstance(step, Step)])

    def _submit(self, call: _Call, work: Work, after: list[Step]) -> object:
        """The default stream is that of the rank's device, whichever device is current."""
        devices = self._machine.devices
        before = devices.current()
        devices.bind(call.rank.device)
        try:
            return self._machine.scheduler.submit(call.stream, work, after)
        finally:
            devices.bind(before)


def _match(calls: list[_Call]) -> list[list[_Call]]:
    """Each rank's nth call on a communicator belongs to that communicator's nth collective."""
    matches: dict[tuple[int, int], list[_Call]] = {}
    for position, call in enumerate(calls):
        turn = sum(earlier.rank == call.rank for earlier in calls[:position])
        matches.setdefault((call.rank.world, turn), []).append(call)
    for matched in matches.values():
        if len(matched) != matched[0].rank.size or len({c.collective for c in matched}) > 1:
            raise Refusal(INVALID_USAGE)
        matched.sort(key=lambda call: call.rank.number)
    return list(matches.values())


def _load(machine: Machine) -> None:
    def lacking(name: str) -> native.Function:
        def refuse() -> None:
            raise Refusal(machine.lack(name))

        return refuse

    calls = _Calls(machine)
    functions = {f"nccl{name}": lacking(f"nccl{name}") for name in _NOT_MODELLED}
    native.export(_OWN_NAME, functions | native.methods(calls, "nccl"), calls.around)


def _relinked(binding: Path) -> Path:
    """Returns a copy of CuPy's binding that needs this NCCL in place of the real one."""
    code = binding.read_bytes().replace(_REAL_NAME.encode(), _OWN_NAME.encode())
    copy = native.CACHE / hashlib.sha256(code).hexdigest()[:20] / binding.name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        partial = copy.with_name(f"partial-{threading.get_native_id()}")
        partial.write_bytes(code)
        partial.replace(copy)
    return copy


class _OwnSymbolsFirst(ExtensionFileLoader):
    """Loads a module that prefers its own libraries to those that PyTorch has made global."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        flags = sys.getdlopenflags()
        sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
        try:
            return super().create_module(spec)
        finally:
            sys.setdlopenflags(flags)


def load_on_import(machine: Machine) -> None:
    """Links CuPy's binding to this NCCL. PyTorch needs the real one, under the real name."""
    load = functools.cache(functools.partial(_load, machine))

    class Finder:
        def find_spec(
            self, name: str, path: Sequence[str] | None, target: object = None
        ) -> ModuleSpec | None:
            if name != _BINDING or os.getenv("SIMULATOR_NO_NCCL") == "1":
                return None
            original = PathFinder.find_spec(name, path)
            if original is None or original.origin is None:
                return None
            load()
            copy = str(_relinked(Path(original.origin)))
            return spec_from_file_location(name, copy, loader=_OwnSymbolsFirst(name, copy))

    sys.meta_path.insert(0, Finder())
