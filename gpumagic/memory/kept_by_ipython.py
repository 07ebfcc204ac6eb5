"""What IPython keeps alive behind the user's back: displayed values, and the last traceback."""

import builtins
import gc
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from ..core.errors import chain
from ..libraries import recognise
from .walk import Search

UNDERSCORES = ("_", "__", "___")
_MOST_SEARCHES = 5


class Local(NamedTuple):
    """A local variable of a function that has failed."""

    name: str
    function: str
    is_inside_forward: bool  # the function is a model's `forward`, or was called by one


def current_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def own_underscores(shell: Any) -> list[tuple[str, object]]:
    """Returns those of `_`, `__` and `___` that the user has assigned, as in `x, _ = pair`."""
    # They are variables like any other.
    if shell is None:
        return []
    present = [(name, shell.user_ns[name]) for name in UNDERSCORES if name in shell.user_ns]
    return [(name, v) for name, v in present if v is not shell.user_ns_hidden.get(name)]


def outputs(shell: Any) -> list[tuple[str, object]]:
    if shell is None:
        return []
    kept = [(f"Out[{n}]", value) for n, value in list(shell.history_manager.output_hist.items())]
    numbered = [(n, v) for n, v in shell.user_ns_hidden.items() if n[0] == "_" and n[1:].isdigit()]
    kept += [(f"Out[{name[1:]}]", value) for name, value in numbered]
    kept += [(name, getattr(shell.displayhook, name, None)) for name in UNDERSCORES]
    kept += [(name, shell.user_ns_hidden.get(name)) for name in UNDERSCORES]  # after %reset out
    kept += [("_", vars(builtins).get("_"))]
    kept += [("%run", vars(module)) for module in shell._main_mod_cache.values()]
    return [*kept, ("_", getattr(shell.last_execution_result, "result", None))]


def _frames(error: BaseException | None) -> list[FrameType]:
    return [frame for link in chain(error) for frame, _ in traceback.walk_tb(link.__traceback__)]


def locals_of(error: BaseException | None) -> list[object]:
    """Returns the objects that the error's frames hold, and the errors of its chain."""
    # It avoids `f_locals`, whose dict would keep them alive.
    held = [(frame, value) for frame in _frames(error) for value in gc.get_referents(frame)]
    held.sort(key=lambda pair: _may_be_locals(*pair))  # so that a local is found by itself first
    return [*(value for _, value in held), *chain(error)]


def _may_be_locals(frame: FrameType, value: object) -> bool:
    """Whether the value may be the `f_locals` that drawing a traceback has left on the frame."""
    code = frame.f_code
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return type(value) is dict and all(type(key) is str and key in names for key in list(value))


def find_local(errors: Iterable[BaseException | None], value: object) -> Local | None:
    """Returns the outermost local that holds the value in the errors' frames."""
    # Only frames that have ended are asked, as those cannot change.
    running = {frame for frame, _ in traceback.walk_stack(None)}
    for error in errors:
        is_inside_forward = False
        for frame in _frames(error):
            function = frame.f_code.co_name
            is_inside_forward |= function in ("forward", "_wrapped_call_impl")
            if frame not in running and any(each is value for each in gc.get_referents(frame)):
                name = next((n for n, each in frame.f_locals.items() if each is value), None)
                return Local(name, function, is_inside_forward) if name else None
    return None


def functions_of(error: BaseException | None) -> set[str]:
    """Returns the names of the functions that the error has come through."""
    return {frame.f_code.co_name for frame in _frames(error)}


def last_exception() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _holding_gpu_memory(shell: Any) -> dict[int, object]:
    left = {str(id(value)): value for _, value in outputs(shell)}
    doomed: dict[int, object] = {}
    # A search credits a shared container to one value only, so it is repeated for the others.
    for _ in range(_MOST_SEARCHES):
        found = {key for key, _ in Search(shell.user_ns).find(left.items(), recognise.is_gpu_array)}
        doomed |= {int(key): left.pop(key) for key in found}
        if not found:
            break
    return doomed


def drop_outputs(shell: Any) -> None:
    """Drops the displayed values that hold GPU memory, and all the modules that %run kept."""
    doomed = _holding_gpu_memory(shell)
    shell.clear_main_mod_cache()  # the functions that %run made keep their own globals
    history = shell.history_manager.output_hist
    for number in [number for number, value in history.items() if id(value) in doomed]:
        del history[number]
    for name, value in list(shell.user_ns_hidden.items()):
        if id(value) in doomed and (name in UNDERSCORES or name[1:].isdigit()):
            for names in (shell.user_ns, shell.user_ns_hidden):
                if names.get(name) is value and name in UNDERSCORES:
                    names[name] = ""  # as at the start, so that IPython goes on setting it
                elif names.get(name) is value:
                    del names[name]
    for name in UNDERSCORES:
        if id(getattr(shell.displayhook, name, None)) in doomed:
            setattr(shell.displayhook, name, "")
    if id(vars(builtins).get("_")) in doomed:
        del vars(builtins)["_"]
    if id(getattr(shell.last_execution_result, "result", None)) in doomed:
        shell.last_execution_result.result = None
    if doomed:
        _clear_frames_that_ran_cells(doomed)


def _clear_frames_that_ran_cells(doomed: dict[int, object]) -> None:
    """Clears the ended frames that hold the result of a cell which displayed one of the values.

    Any exception that was stored during that cell, as by a library's import, keeps them alive.
    """
    kind = sys.modules["IPython.core.interactiveshell"].ExecutionResult
    results = [each for each in gc.get_objects() if type(each) is kind]
    for holder in gc.get_referrers(*(each for each in results if id(each.result) in doomed)):
        if type(holder) is FrameType:  # the collector lists no frame that can still run
            holder.clear()


def drop_traceback(shell: Any) -> bool:
    """Drops the last traceback and its frames' locals, and returns whether there was one."""
    error = last_exception()
    for link in chain(error):
        traceback.clear_frames(link.__traceback__)
    for frame in _frames(error):
        _ = frame.f_locals  # refreshes the copy that drawing the traceback left on the frame
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    if shell is not None:
        shell.InteractiveTB.tb = shell.InteractiveTB.pdb = None  # %debug keeps its last frames
        if shell.last_execution_result is not None:
            shell.last_execution_result.error_in_exec = None
    return error is not None
