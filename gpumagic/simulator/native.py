"""Turns Python functions into shared libraries. Parameter annotations give the C types."""

import ctypes
import functools
import hashlib
import os
import struct
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from .status import Refusal

_USERS_CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
CACHE = Path(os.environ.get("GPUMAGIC_SIMULATOR_CACHE") or f"{_USERS_CACHE}/gpumagic/simulator")

# A plain `int` is a 64-bit word, and a `str` is a C string.
Int = Annotated[int, lambda word: ctypes.c_int32(word).value]
Unsigned = Annotated[int, lambda word: word & 0xFFFFFFFF]

Function = Callable[..., Any]
Around = Callable[[str, Callable[[], Any]], Any]

_immortal: list[object] = []


class UnavailableError(RuntimeError):
    """The simulator cannot be built on this machine."""


class Pointer:
    """A caller's buffer, laid out in `struct` notation. Writes to NULL are dropped."""

    def __init__(self, address: int) -> None:
        self.address = address

    def read(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, ctypes.string_at(self.address, struct.calcsize(layout)))

    def write(self, layout: str, *values: object) -> None:
        if self.address:
            ctypes.memmove(self.address, struct.pack(layout, *values), struct.calcsize(layout))

    def write_text(self, text: str, room: int) -> None:
        kept = text.encode()[: room - 1]
        self.write(f"{len(kept) + 1}s", kept)


def keep_forever(thing: object) -> int:
    """Return the address of an object that C will hold, so that it must never be freed."""
    _immortal.append(thing)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return id(thing)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def static_text(text: str) -> int:
    keep_forever(buffer := ctypes.create_string_buffer(text.encode()))
    return ctypes.addressof(buffer)


def build(soname: str, source: str, *flags: str) -> str:
    """Compiles a library, unless it is in the cache, and returns its path."""
    return build_once(source, soname, lambda: source, *flags)


def build_once(key: object, soname: str, source: Callable[[], str], *flags: str) -> str:
    """Builds a library whose source is made only if the cache has nothing under `key`."""
    if sys.platform != "linux":
        raise UnavailableError("the simulator runs only on Linux")
    digest = hashlib.sha256(repr((key, flags, sys.version)).encode()).hexdigest()
    library = CACHE / digest[:20] / soname
    if not library.exists():
        import subprocess  # Only here, to keep the start of every child quick.

        # Renaming a finished file lets processes and threads race to build the same library.
        partial = library.with_name(f"partial-{threading.get_native_id()}")
        command = ["cc", "-x", "c", "-", "-shared", "-fPIC", "-o", str(partial), *flags]
        command += ["-I", sysconfig.get_path("include"), f"-Wl,-soname,{soname}"]
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(command, input=source(), text=True, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", error)
            raise UnavailableError(f"the simulator cannot be compiled: {reason}") from error
        partial.replace(library)
    return str(library)


@functools.cache
def _bridge() -> ctypes.PyDLL:
    source = Path(__file__).with_name("bridge.c").read_text()
    bridge = ctypes.PyDLL(build("libsimulatorbridge.so", source))
    bridge.shield.restype = ctypes.py_object
    return bridge


def shield(function: Function) -> Function:
    """Wrap `function` so that, as with native code, an interrupt waits until it returns."""
    shielded: Function = _bridge().shield(ctypes.py_object(function))
    return shielded


def methods(owner: object, *prefixes: str) -> dict[str, Function]:
    return {name: getattr(owner, name) for name in dir(owner) if name.startswith(prefixes)}


def _decoder(annotation: Any) -> Function:
    if annotation is str:
        return lambda word: ctypes.string_at(word).decode()
    decode: Function = getattr(annotation, "__metadata__", [annotation])[0]
    return decode


def _parameters(function: Function) -> list[Any]:
    return [kind for key, kind in function.__annotations__.items() if key != "return"]


def _stub(name: str, slot: int, function: Function) -> str:
    """C source of an export. Words that a caller did not pass are read but never used."""
    count = len(_parameters(function)) or 1
    words = ", ".join(f"w{position}" for position in range(count))
    head = f"long {name}({words.replace('w', 'long w')})"
    return f"{head} {{ return enter(entries[{slot}], (long[]){{{words}}}, {count}); }}"


def _entry(name: str, function: Function, around: Around) -> Function:
    decoders = [_decoder(kind) for kind in _parameters(function)]

    def entry(*words: int) -> int:
        arguments = [decode(word) for decode, word in zip(decoders, words, strict=False)]
        try:
            return int(around(name, lambda: function(*arguments)) or 0)
        except Refusal as refusal:
            return refusal.code

    return entry


def export(
    soname: str,
    functions: Mapping[str, Function],
    around: Around,
    more_source: str = "",
    flags: Iterable[str] = (),
) -> ctypes.CDLL:
    """Load a library that any later `dlopen(soname)` in this process will find.

    Each export runs as `around(name, body)`. It returns a Refusal's code, or its result, or 0.
    """
    lines = [
        "static long (*enter)(void *, long *, int);",
        f"static void *entries[{len(functions)}];",
        "void **simulator_connect(void *bridge) { enter = bridge; return entries; }",
        *(_stub(name, slot, function) for slot, (name, function) in enumerate(functions.items())),
        more_source,
    ]
    library = ctypes.CDLL(build(soname, "\n".join(lines), *flags))
    library.simulator_connect.restype = ctypes.POINTER(ctypes.c_void_p)
    entries = library.simulator_connect(_bridge().enter)
    for slot, (name, function) in enumerate(functions.items()):
        entries[slot] = keep_forever(_entry(name, function, around))
    return library
