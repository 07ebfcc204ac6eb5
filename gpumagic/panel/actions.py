"""What the buttons do to the notebook. Each runs on the shell's thread, and says what happened."""

from __future__ import annotations

from collections.abc import Callable

from ..runtime import pending, reclaim


def _sync() -> str:
    pending.finish_all()
    return "All queued work has ended."


def _clear() -> str:
    return pending.clear_errors() or "The errors are cleared."


ACTIONS: dict[str, Callable[[], str]] = {"sync": _sync, "free": reclaim.free, "clear": _clear}


def perform(name: str) -> tuple[str, bool]:
    """The outcome in words, and whether it is a failure. No cell is there to take a traceback."""
    try:
        return ACTIONS[name](), False
    except KeyboardInterrupt:
        return "Interrupted.", True
    except Exception as error:
        headline = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {headline}", True
