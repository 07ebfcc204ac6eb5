"""The subcommands of `%gpu`."""

import difflib
import functools
from collections.abc import Callable

from IPython.display import display

from ..core.errors import UsageError
from ..faults import history, report, stuck
from ..memory import holders, listing
from ..monitor.reading import status
from ..monitor.views import ErrorView
from ..runtime import pending, reclaim
from ..session import session


def _panel() -> None:
    from ..panel.dashboard import Dashboard

    display(Dashboard())


def _sync() -> None:
    try:
        pending.finish_all()
    except KeyboardInterrupt:
        stuck.say_what_goes_on()
        raise


def _error() -> None:
    pending.take_failures()  # the user has seen them now
    record, dead = history.last_error(), history.fatal() is not None
    if record or dead:
        display(ErrorView(record, dead))
    else:
        print("No error is recorded.")


def _clear_error() -> None:
    if warning := pending.clear_errors():
        print(warning)


def _doctor(check: bool = False) -> None:
    from .. import doctor

    doctor.run(check)


COMMANDS: dict[str, Callable[[], object]] = {
    "": lambda: display(status()),
    "panel": _panel,
    "sync": _sync,
    "error": _error,
    "error clear": _clear_error,
    "memory": lambda: print(listing.table(holders.census(session.namespace))),
    "free": lambda: print(reclaim.free()),
    "doctor": _doctor,
    "doctor --check": functools.partial(_doctor, check=True),
}


def run(line: str) -> None:
    command = " ".join(line.partition("#")[0].lower().split())
    if command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean %gpu {close[0]}? " if close else ""
        known = ", ".join(name for name in COMMANDS if name)
        raise UsageError(f"There is no %gpu {command}. {hint}Write %gpu alone, or with: {known}.")
    pending.retire()  # so that a fault of an --async cell shows
    if command == "error":
        report.record_unmet_death()
    COMMANDS[command]()
    if command in ("", "error", "panel"):  # these have shown it
        report.take_unmet()
