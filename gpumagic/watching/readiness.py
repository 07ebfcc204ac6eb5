"""Whether watched calls can be marked here, found out at the first of them."""

from collections.abc import Callable

from ..core.errors import UsageError
from ..core.notices import say_once
from ..session import session

can_mark = False  # True once CUDA has started and cuda-bindings has loaded


def find_out(at_cell_end: Callable[[], object]) -> bool:
    """Returns whether calls can be marked now, and if so sets up the rest of watching."""
    global can_mark
    # Imported here, since they would slow the loading of the extension.
    from ..backends.cuda import detect, driver
    from ..faults import output, repeats, stuck, unreported

    if not detect.cuda_started():  # as with a library's build for AMD's GPUs
        return False
    try:
        driver.api()
    except UsageError as error:
        say_once("unwatched", f"calls are not watched, so a fault will have no stack. {error}")
        return False
    can_mark = True
    session.undo.callback(_forget)
    session.undo.callback(at_cell_end)
    session.after_cell += [at_cell_end, unreported.look]
    session.once(output.fold_asserts)
    session.once(stuck.listen)
    session.once(repeats.silence_destructors)
    return True


def _forget() -> None:
    global can_mark
    can_mark = False
