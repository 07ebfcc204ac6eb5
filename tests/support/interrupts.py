"""For the stress tests: the state that guards must put back, and Ctrl-C at a chosen step."""

import dis
import functools
import inspect
import os
import sys
import threading
from pathlib import Path

import gpumagic as gm
from gpumagic.backends.cuda import detect
from gpumagic.core import guards, undo
from gpumagic.core.backend import selection
from gpumagic.faults import output
from gpumagic.marks import sites, stream_marks, tracker
from gpumagic.runtime import activity, scope

PACKAGE = str(Path(gm.__file__).parent) + os.sep


def state():
    """What this thread would find changed if a guard had not put everything back."""
    around = tracker.current()
    found = {
        "device": gm.current_device(),
        "cpu streams": [gm.current_stream(f"cpu:{index}") for index in range(3)],
        "selection": (selection.device, selection.streams_set),
        "panel's device": activity.device,
        "guards": list(guards._open.guards),
        "loans": undo.count_changes(),
        "scopes": list(scope.open_scopes()),
        "trails": list(tracker._open.trackers),
        "site": around and around.site,
        "annotations": sites.annotated.get(),
        "writers": {writer for marks in stream_marks.all_marks() for writer in marks.writers},
        "locked lanes": [marks.name for marks in stream_marks.all_marks() if marks._lock.locked()],
        "tap users": {  # a terminal's is ended between cells, or else as the next one starts
            user
            for tap in output._taps.values()
            for user in tap.users
            if not isinstance(user, output._Terminal)
        },
        "descriptors": [os.fstat(_untapped(descriptor)).st_ino for descriptor in (1, 2)],
        "reentrant locks": _held_locks(),
    }
    return found | _cuda_state() if detect.cuda_started() else found


def _untapped(descriptor):
    """Returns what the descriptor will be again once a terminal's tap has ended."""
    tap = output._taps.get(descriptor)
    terminals = tap and any(isinstance(user, output._Terminal) for user in tap.users)
    return tap._original if terminals else descriptor


def _held_locks():
    lock_type = type(threading.RLock())
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("gpumagic.")]
    locks = [(module.__name__, vars(module).get("_lock")) for module in modules]
    return [name for name, lock in locks if type(lock) is lock_type and lock._is_owned()]


def _cuda_state():
    import cupy
    from cuda.bindings import driver

    _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode(0))
    driver.cuThreadExchangeStreamCaptureMode(mode)
    indices = range(gm.device_count())
    streams = [cupy.cuda.get_current_stream(index).ptr for index in indices]
    # A `with` goes back to the top of CuPy's own stack, and so shows what was left there.
    with cupy.cuda.Stream.null:
        pass
    return {
        "context": int(driver.cuCtxGetCurrent()[1]),
        "capture mode": int(mode),
        "CuPy's device": cupy.cuda.Device().id,
        "CuPy's streams": streams,
        "CuPy's stack": cupy.cuda.get_current_stream().ptr,
        "gpu streams": [gm.current_stream(index) for index in indices],
    }


def changes(before):
    now = state()
    return {key: (was, now[key]) for key, was in before.items() if now[key] != was}


@functools.cache
def _steps_in(code):
    """The offsets of each line's start, and of what follows a call or a loop's turn.

    With a function's start, that takes in every place where CPython runs signal handlers. Left
    out are the instructions that cross the edge of a `try` or a `with`, where it runs none.
    """
    listing = dis.Bytecode(code)
    instructions = [each for each in listing if each.opname != "NOP"]
    lines = {offset for offset, _ in dis.findlinestarts(code)}

    def handler(instruction):
        entries = listing.exception_entries
        return next((e.target for e in entries if e.start <= instruction.offset < e.end), None)

    steps, leaving = set(), set()
    for index, each in enumerate(instructions[1:], 1):
        before = instructions[index - 1]
        ahead = [(other.opname, other.argval) for other in instructions[index : index + 3]]
        if ahead == [("LOAD_CONST", None)] * 3 or each.opname == "PUSH_EXC_INFO":
            leaving.add(each.offset)
        after_call = before.opname.startswith("CALL") and handler(before) == handler(each)
        starts_line = each.offset in lines and each.opname not in ("SWAP", "POP_TOP")
        if starts_line or after_call or each.opname == "JUMP_BACKWARD":
            steps.add(each.offset)
    return steps - leaving


class Interrupter:
    """Lists the steps that gpumagic's code takes, and raises KeyboardInterrupt at one of them."""

    def __init__(self, at=None):
        self.steps = []
        self.hit = None
        self._at = at

    def run(self, action):
        """Whether the interrupt came out."""
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants one such frame beforehand
        sys.settrace(self._on_call)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    def _on_call(self, frame, event, argument):
        code = frame.f_code
        # Python drops what a destructor raises, and what a generator raises while it is closed.
        if not code.co_filename.startswith(PACKAGE) or code.co_name == "__del__":
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        if not code.co_flags & inspect.CO_GENERATOR:
            self._step(frame, first=True)
        return self._on_opcode

    def _on_opcode(self, frame, event, argument):
        if event == "opcode" and frame.f_lasti in _steps_in(frame.f_code):
            self._step(frame, first=False)
        return self._on_opcode

    def _step(self, frame, first):
        self.steps.append((frame.f_code, frame.f_lasti))
        if len(self.steps) - 1 == self._at:
            code = frame.f_code
            self.hit = f"{code.co_qualname}, {code.co_filename[len(PACKAGE) :]}:{frame.f_lineno}"
            # The call that a user's `with` makes, before its `try` has begun.
            outside = not frame.f_back.f_code.co_filename.startswith(PACKAGE)
            before_try = first or not dis.Bytecode(code).exception_entries or _before_try(frame)
            self.as_exit_starts = code.co_name == "__exit__" and outside and before_try
            raise KeyboardInterrupt


def _before_try(frame):
    return frame.f_lasti < dis.Bytecode(frame.f_code).exception_entries[0].start
