"""Gets an extension's PTX, with line information, by running its build's nvcc commands again."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from ...core.notices import say
from ...ptx import CannotInstrumentError
from ..substitution import SOURCE_FILE, Program

PROGRESS_SECONDS = 10.0
_INLINE_SOURCE = "cuda.cu"  # which load_inline writes, from the user's strings
_OUTPUTS = re.compile(r" (?:-c|-MD|--generate-dependencies-with-compile)(?= )")
_NAMED_OUTPUTS = ("-o", "-MF", "--dependency-output")
_ARCHITECTURE_OPTIONS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code")
# An anonymous namespace's name, which may end in a number that differs in each compile.
_ANONYMOUS = re.compile(r"(\d+)(_GLOBAL__N__[0-9a-f]+_\d+_)")
_CHANGED = "a source, a header or an option of its extension has changed since that was built"


class Build:
    """A loaded library, and the folder in which ninja has built it."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self._built, self._loaded = library.stat().st_mtime_ns, time.time_ns()
        self._inline = library.with_name(_INLINE_SOURCE)
        # A later load_inline overwrites it.
        self._inline_text = self._inline.read_text() if self._inline.exists() else ""
        self._texts: dict[int, list[str] | str] = {}  # each source's PTX, or why there is none
        self._programs: dict[tuple[str, int], Program] = {}
        self._lock = threading.Lock()

    def program(self, symbol: str) -> Program:
        """Returns a kernel's code for the current GPU, or raises CannotInstrumentError."""
        major, minor = sys.modules["torch"].cuda.get_device_capability()
        capability = 10 * major + minor
        with self._lock:
            if capability not in self._texts:
                try:
                    self._texts[capability] = self._cached(capability)
                except CannotInstrumentError as reason:
                    self._texts[capability] = str(reason)
        if isinstance(texts := self._texts[capability], str):
            raise CannotInstrumentError(texts)
        if (symbol, capability) not in self._programs:
            self._programs[symbol, capability] = self._find(symbol, texts)
        return self._programs[symbol, capability]

    def _find(self, symbol: str, texts: list[str]) -> Program:
        texts = [_with_namespace_of(symbol, text) for text in texts]
        found = [text for text in texts if f".entry {symbol}(" in text]
        if len(found) != 1:
            raise CannotInstrumentError(f"{len(found)} of its extension's sources define it")
        files = dict.fromkeys(map(Path, re.findall(r'\.file\s+\d+\s+"([^"]*)"', found[0])))
        if inline := next((each for each in files if each.resolve() == self._inline), None):
            ptx, source = found[0].replace(f'"{inline}"', f'"{SOURCE_FILE}"'), self._inline_text
            return Program(ptx, symbol, source, (source,))
        own = (each for each in files if "-packages" not in str(each) and each.is_file())
        return Program(found[0], symbol, "\n".join(f.read_text(errors="replace") for f in own))

    def _cached(self, capability: int) -> list[str]:
        """Returns the PTX of each CUDA source, which is kept beside the library."""
        file = self.library.with_suffix(f".gpumagic-{capability}.ptx")
        stamp = f"// for the library of {self._built}\n"
        with contextlib.suppress(OSError):
            if (kept := file.read_text()).startswith(stamp):
                return kept.split(stamp)[1:]
        texts = [self._compile(command, capability) for command in self._commands()]
        with contextlib.suppress(OSError):
            partial = file.with_suffix(f".{os.getpid()}")
            partial.write_text("".join(stamp + text for text in texts))
            partial.replace(file)
        return texts

    def _commands(self) -> list[str]:
        if self.library.with_name("build.ninja").stat().st_ctime_ns > self._loaded:
            raise CannotInstrumentError(_CHANGED)
        command = ["ninja", "-t", "commands", self.library.name]
        listed = subprocess.run(command, cwd=self.library.parent, capture_output=True, text=True)
        if listed.returncode:  # the build file is that of a later version
            raise CannotInstrumentError(_CHANGED)
        return [
            line
            for line in listed.stdout.splitlines()
            if re.search(r"\.cuda\.o'? ", line) and " -c " in line
        ]

    def _compile(self, command: str, capability: int) -> str:
        words = shlex.split(command)
        source = words[words.index("-c") + 1]
        self._require_unchanged([source])
        say(
            f"--check is compiling {Path(source).name} of {self.library.stem} again, to look "
            "inside its kernels. That is needed once for each build, and can take half a minute."
        )
        with tempfile.TemporaryDirectory() as folder:
            ptx, read = Path(folder, "code.ptx"), Path(folder, "code.d")
            outputs = ["--ptx", "-lineinfo", "-o", str(ptx), "-MD", "-MF", str(read)]
            if self._run([*_for_ptx(command, capability), *outputs], folder):
                raise CannotInstrumentError("its source does not compile a second time")
            self._require_unchanged(
                shlex.split(read.read_text().replace("\\\n", " ").partition(": ")[2])
            )
            return ptx.read_text()

    def _require_unchanged(self, files: list[str]) -> None:
        for file in (self.library.parent / each for each in files):
            times = file.stat() if file.exists() else None
            if not times or times.st_mtime_ns > self._built or times.st_ctime_ns > self._loaded:
                raise CannotInstrumentError(_CHANGED)

    def _run(self, command: list[str], scratch: str) -> int:
        """Runs the compiler, says how long it has taken so far, and ends it at an interrupt."""
        start, quiet = time.monotonic(), subprocess.DEVNULL
        environment = os.environ | {"TMPDIR": scratch}
        with subprocess.Popen(
            command,
            cwd=self.library.parent,
            env=environment,
            stdout=quiet,
            stderr=quiet,
            process_group=0,
        ) as process:
            try:
                while True:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        return process.wait(PROGRESS_SECONDS)
                    say(f"still compiling, after {time.monotonic() - start:.0f} seconds.")
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def _for_ptx(command: str, capability: int) -> list[str]:
    """Returns a compile command without its outputs, and with the one architecture that runs."""
    kept, architectures = [], []
    words = iter(shlex.split(_OUTPUTS.sub("", command)))
    for word in words:
        option, _, value = word.partition("=")
        if option in _ARCHITECTURE_OPTIONS:
            architectures += re.findall(r"(?:compute|sm)_(\d+)([a-z]?)", value or next(words))[:1]
        elif word in _NAMED_OUTPUTS:
            next(words)
        else:
            kept.append(word)
    usable = [(int(n), suffix) for n, suffix in architectures if int(n) <= capability]
    number, suffix = max(usable, default=(capability, ""))
    return [*kept, f"-arch=compute_{number}{suffix}"]


def _with_namespace_of(symbol: str, ptx: str) -> str:
    """Gives an anonymous namespace in the PTX the name that it has in a kernel's symbol."""
    if (wanted := _ANONYMOUS.search(symbol)) is None:
        return ptx
    for found in _ANONYMOUS.finditer(ptx):
        if found[2] == wanted[2]:
            old, new = (m.string[m.start() : m.start(2) + int(m[1])] for m in (found, wanted))
            return ptx.replace(old, new)
    return ptx
