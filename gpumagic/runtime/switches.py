"""Which of --check, --races and --nan are on, and turning them on or off for every cell."""

from typing import Literal

from ..session import RACES_EVERYWHERE, session

NAMES = ("check", "races", "nan")
# A switch is "held" while something else needs it: a header, a block, or --races for --check.
State = Literal["on", "held", "off"]


def states() -> dict[str, State]:
    """Returns each switch's state, or nothing if the extension is not loaded."""
    if session.shell is None:
        return {}
    return {
        "check": _state(session.check, bool(session.checks)),
        "races": _state(RACES_EVERYWHERE in session.races, bool(session.races)),
        "nan": _state(session in session.nan_users, bool(session.nan_users)),
    }


def _state(is_set: bool, is_in_effect: bool) -> State:
    if is_set:
        return "on"
    return "held" if is_in_effect else "off"


def change(**settings: bool) -> None:
    """Sets switches through %config, so that IPython's settings agree with them."""
    for name, value in settings.items():
        session.shell.run_line_magic("config", f"GPUMagic.{name} = {value}")
