"""What the buttons do to the notebook. Each runs on the shell's thread, and says what happened."""

from collections.abc import Callable

from ..runtime import pending, reclaim


def _sync() -> str:
    pending.finish_all()
    return "All queued work has ended."


ACTIONS: dict[str, Callable[[], str]] = {
    "sync": _sync,
    "free": reclaim.free,
    "clear": lambda: pending.clear_errors() or "The errors are cleared.",
}


def perform(name: str) -> tuple[str, bool]:
    """The outcome in words, and whether it is a failure. No cell is there to take a traceback."""
    try:
        return ACTIONS[name](), False
    except KeyboardInterrupt:
        return "Interrupted.", True
    except Exception as error:
        headline = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {headline}", True
