"""Shared memory that has no name, so that nothing is left when both processes are gone."""

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from ..backends.cuda import contexts, driver

_PIECE = 1 << 22  # bytes


class Arena:
    """A stretch of shared memory that can grow."""

    def __init__(self, token: str | None = None) -> None:
        """Makes an arena, or opens the one whose `token` the parent passed."""
        self._file = None
        if token is not None and sys.platform == "win32":
            self.descriptor = os.open(token, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)
        elif token is not None:
            self.descriptor = int(token)
            os.set_inheritable(self.descriptor, False)
        elif hasattr(os, "memfd_create"):
            self._file = os.fdopen(os.memfd_create("gpumagic"), "r+b")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        if self._file is not None:
            self.descriptor = self._file.fileno()
            self.token = str(self._file.name if sys.platform == "win32" else self.descriptor)

    def resize(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    @contextlib.contextmanager
    def mapped(self) -> Iterator[int]:
        """Maps the arena for a block, and yields its address, or 0 if it is empty."""
        if not (size := os.fstat(self.descriptor).st_size):
            yield 0
            return
        with mmap.mmap(self.descriptor, size) as memory:
            yield ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def download(host: int, gpu: int | None, address: int, size: int) -> None:
    if gpu is None:
        ctypes.memmove(host, address, size)
    else:
        with contexts.bound(gpu):
            driver.call("cuMemcpyDtoH", host, address, size)


def upload(host: int, gpu: int | None, address: int, size: int) -> None:
    if gpu is None:
        ctypes.memmove(address, host, size)
    else:
        with contexts.bound(gpu):
            driver.call("cuMemcpyHtoD", address, host, size)
            driver.call("cuStreamSynchronize", contexts.LEGACY)  # the copy may only be staged


def _pieces(size: int) -> Iterator[tuple[int, int]]:
    return ((at, min(_PIECE, size - at)) for at in range(0, size, _PIECE))


def same_bytes(first: int, second: int, size: int) -> bool:
    return all(
        ctypes.string_at(first + at, length) == ctypes.string_at(second + at, length)
        for at, length in _pieces(size)
    )


def upload_changes(old: int, new: int, gpu: int | None, address: int, size: int) -> None:
    """Writes to `address` the bytes of `new` that differ from those of `old`."""
    # Another thread may have written the others.
    import numpy

    def view(start: int, length: int) -> Any:
        return numpy.ctypeslib.as_array((ctypes.c_uint8 * length).from_address(start))

    for at, length in _pieces(size):
        if not (differ := view(old + at, length) != view(new + at, length)).any():
            continue
        if gpu is None:
            numpy.copyto(view(address + at, length), view(new + at, length), where=differ)
        else:
            merged = numpy.empty(length, "u1")
            download(merged.ctypes.data, gpu, address + at, length)
            numpy.copyto(merged, view(new + at, length), where=differ)
            upload(merged.ctypes.data, gpu, address + at, length)
