"""Finds the PTX behind a cubin, and the cubin for some PTX, through NVIDIA's own compilers.

Libraries load cubins, so each one's PTX is noted as it is compiled. The notes are kept on disk,
as the libraries' cubins are.
"""

import ctypes
import functools
import hashlib
import importlib
import re
import threading
from pathlib import Path
from typing import Any

from . import images, native
from .devices import CAPABILITY
from .importing import after_import
from .status import Refusal

_NEWEST_PTX = (9, 0)  # for CUDA 13.0
_JIT_COMPILER_NOT_FOUND, _PTX_TOO_NEW = 221, 222
INVALID_PTX = 218


def _file(data: bytes, suffix: str) -> Path:
    return native.CACHE / "ptx" / (hashlib.sha256(data).hexdigest()[:32] + suffix)


def _note_of(cubin: bytes) -> Path:
    # A loaded image has no size, so only the part that its headers describe can be compared.
    return _file(images.copy(native.address_of(ctypes.c_char_p(cubin))), ".ptx")


def _store(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{threading.get_native_id()}")
    partial.write_bytes(data)
    partial.replace(file)


def ptx_of(cubin: bytes) -> str | None:
    note = _note_of(cubin)
    return note.read_text().rstrip("\0") if note.exists() else images.Cubin(cubin).ptx()


def assemble(ptx: str) -> bytes:
    """Returns the cubin that a driver would make of the PTX, or raises its refusal."""
    version = re.search(r"\.version\s+(\d+)\.(\d+)", ptx)
    if version and tuple(map(int, version.groups())) > _NEWEST_PTX:
        raise Refusal(_PTX_TOO_NEW)
    file = _file(ptx.encode(), ".cubin")
    if not file.exists():
        _store(file, _link(ptx))
    return file.read_bytes()


def _link(ptx: str) -> bytes:
    target = "sm_{}{}".format(*CAPABILITY)
    try:
        linker = importlib.import_module("cuda.bindings.nvjitlink")
        handle = linker.create(1, [f"-arch={target}{'a' * (f'{target}a' in ptx)}"])
    except (ImportError, RuntimeError):
        raise Refusal(_JIT_COMPILER_NOT_FOUND) from None
    try:
        text = ptx.encode() + b"\0"
        linker.add_data(handle, linker.InputType.PTX, text, len(text), "loaded.ptx")
        linker.complete(handle)
        cubin = bytearray(linker.get_linked_cubin_size(handle))
        linker.get_linked_cubin(handle, cubin)
    except linker.nvJitLinkError:
        raise Refusal(INVALID_PTX) from None
    finally:
        linker.destroy(handle)
    return bytes(cubin)


def _note_cupys(nvrtc: Any) -> None:
    get_cubin = nvrtc.getCUBIN

    def noting(program: int) -> bytes:
        cubin: bytes = get_cubin(program)
        _store(_note_of(cubin), nvrtc.getPTX(program))
        return cubin

    nvrtc.getCUBIN = noting


def _note_nvrtcs(nvrtc: Any) -> None:
    get_cubin = nvrtc.nvrtcGetCUBIN

    def noting(program: Any, cubin: Any) -> Any:
        answer = get_cubin(program, cubin)
        if not int(answer[0]) and len(cubin):
            ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
            nvrtc.nvrtcGetPTX(program, ptx)
            _store(_note_of(bytes(cubin)), bytes(ptx))
        return answer

    nvrtc.nvrtcGetCUBIN = noting


def _with_grid_sync(ptx: str) -> str:
    """Defines the functions that Numba links from NVIDIA's device runtime, which has no PTX."""
    text, count = re.subn(r"\.extern \.func[^;{]*\bcudaCG\w+[^;{]*;", "", ptx.rstrip("\0"))
    return text + Path(__file__).with_name("grid_sync.ptx").read_text() if count else ptx


def _note_numbas(codegen: Any) -> None:
    get_cubin = codegen.CUDACodeLibrary.get_cubin

    @functools.wraps(get_cubin)
    def noting(library: Any, cc: Any = None) -> Any:
        linked = get_cubin(library, cc)
        if not (note := _note_of(bytes(linked.code))).exists():
            ptx = library.get_lto_ptx(cc) if library._lto else library.get_asm_str(cc)
            _store(note, _with_grid_sync(ptx).encode())
        return linked

    codegen.CUDACodeLibrary.get_cubin = noting


def note_on_import() -> None:
    after_import("cupy_backends.cuda.libs.nvrtc", _note_cupys)
    after_import("cuda.bindings.nvrtc", _note_nvrtcs)
    after_import("numba.cuda.codegen", _note_numbas)
