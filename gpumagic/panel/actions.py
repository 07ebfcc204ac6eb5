"""What the buttons do to the notebook. Each runs on the shell's thread, and says what happened."""

from ..runtime import pending, reclaim, switches

_SWITCHING = [f"{name} {state}" for name in switches.NAMES for state in ("on", "off")]
ACTIONS = ("sync", "free", "clear", *_SWITCHING)


def perform(name: str, newest_seen: float) -> tuple[str, bool]:
    """The outcome in words, and whether it is a failure. No cell is there to take a traceback.

    `newest_seen` is the time of the newest error that the page showed at the press.
    """
    try:
        if name in _SWITCHING:
            switch, state = name.split()
            switches.change(**{switch: state == "on"})
            return "", False  # the switch itself shows the outcome
        if name == "clear":
            return pending.clear_errors(newest_seen) or "The errors are cleared.", False
        if name == "free":
            return reclaim.free(), False
        pending.finish_all()
        return "All queued work has ended.", False
    except KeyboardInterrupt:
        return "Interrupted.", True
    except Exception as error:
        headline = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {headline}", True
