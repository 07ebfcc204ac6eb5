"""The subcommands of `%gpu`."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable
from typing import Any

from IPython.display import display

from ..core.errors import UsageError
from ..faults import history
from ..runtime import pending


def _status(shell: Any) -> None:
    from ..monitor.reading import status

    display(status())


def _panel(shell: Any) -> None:
    from ..panel.dashboard import Dashboard

    display(Dashboard())


def _error(shell: Any) -> None:
    from ..monitor.views import ErrorView

    if (record := history.last_error()) is None:
        print("No error is recorded.")
    else:
        display(ErrorView(record))


def _clear_error(shell: Any) -> None:
    if warning := pending.clear_errors():
        print(warning)


def _sync(shell: Any) -> None:
    pending.finish_all()


def _memory(shell: Any) -> None:
    from ..memory import holders, listing

    print(listing.table(holders.census(shell.user_ns)))


def _free(shell: Any) -> None:
    from ..runtime import reclaim

    print(reclaim.free())


def _doctor(shell: Any, check: bool = False) -> None:
    from .. import doctor

    doctor.run(check)


COMMANDS: dict[str, Callable[[Any], None]] = {
    "": _status,
    "panel": _panel,
    "sync": _sync,
    "error": _error,
    "error clear": _clear_error,
    "memory": _memory,
    "free": _free,
    "doctor": _doctor,
    "doctor --check": functools.partial(_doctor, check=True),
}


def run(line: str, shell: Any) -> None:
    command = " ".join(line.partition("#")[0].lower().split())
    if command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean %gpu {close[0]}? " if close else ""
        known = ", ".join(name for name in COMMANDS if name)
        raise UsageError(f"There is no %gpu {command}. {hint}Write %gpu alone, or with: {known}.")
    pending.retire()  # so that a fault of an --async cell shows
    if command == "error":
        pending.take_failures()  # the user has seen them now
    COMMANDS[command](shell)
