"""The subcommands of `%gpu`."""

import difflib
import functools
from collections.abc import Callable

from IPython.display import display

from ..checks import coverage
from ..core.errors import UsageError
from ..core.health import health
from ..faults import history, stuck, unreported
from ..memory import holders, listing
from ..monitor.reading import status
from ..monitor.views import ErrorView
from ..runtime import pending, reclaim, switches
from ..session import session

_SUBJECTS = {"check": "--check", "races": "--races, which includes --check,", "nan": "--nan"}
_HOW = {"on": "for every cell. %gpu check off turns it off.", "held": "only through a header."}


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
    record, dead = history.last_error(), health.latest is not None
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


def _set(**settings: bool) -> None:
    switches.change(**settings)
    print(_state_of_switches())


def _state_of_switches() -> str:
    states = switches.states()
    lines = [
        f"{_SUBJECTS[name]} is on {_HOW[state]}"
        for name, state in states.items()
        if state != "off" and not (name == "check" and states["races"] == "on")
    ]
    return "\n".join(lines) or "--check, --races and --nan are off. %gpu check on turns --check on."


def _show_check() -> None:
    kernels = coverage.describe() or ["No kernel has been launched under it."]
    print(_state_of_switches(), *kernels, sep="\n")


def _simulate(count: str = "") -> None:
    from .simulate import simulate

    print(simulate(count))


HELP = """\
A GPU fault's report names its line. These find more, or show more:
  %gpu check on|off   turn bad indices and overruns into exceptions that CUDA survives
  %gpu check races    also find data races and missing barriers in your kernels
  %gpu check nan      name the PyTorch operation where a NaN began
  %gpu check          what is on, and which kernels have been checked
  %gpu error          the last error's whole report; %gpu error clear forgets the errors
  %gpu memory         who holds GPU memory; %gpu free releases what no variable holds
  %gpu                the devices, the streams and the last error; %gpu panel shows them live
  %gpu sync           wait for all work, and raise its failure
  %gpu doctor         check the installation; with --check, try the GPU too
  %gpu simulate [N]   with no GPU, simulate N of them; run it before any GPU import

%%device 1 runs a cell on cuda:1, and %device 1 runs every later cell there. Their flags:
  --stream NAME       on a stream of its own; --async returns at once
  --time              print the GPU's time and the CPU's
  --check             as %gpu check on, for that cell; likewise --races and --nan
  --trace, --step     find the cause of a fault that the report has left open
  --isolate           in a worker process, so that a fault loses no variable
%%device? explains them all."""

COMMANDS: dict[str, Callable[[], object]] = {
    "": lambda: display(status()),
    "panel": _panel,
    "sync": _sync,
    "error": _error,
    "error clear": _clear_error,
    "check": _show_check,
    "check on": functools.partial(_set, check=True),
    "check races": functools.partial(_set, races=True),
    "check nan": functools.partial(_set, nan=True),
    "check off": functools.partial(_set, check=False, races=False, nan=False),
    "help": lambda: print(HELP),
    "memory": lambda: print(listing.table(holders.census(session.namespace))),
    "free": lambda: print(reclaim.free()),
    "simulate": _simulate,
    "doctor": _doctor,
    "doctor --check": functools.partial(_doctor, check=True),
}


def run(line: str) -> None:
    command = " ".join(line.partition("#")[0].lower().split())
    if command.partition(" ")[0] == "simulate":
        return _simulate(command.partition(" ")[2])
    if command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean %gpu {close[0]}? " if close else ""
        known = ", ".join(name for name in COMMANDS if name)
        raise UsageError(f"There is no %gpu {command}. {hint}Write %gpu alone, or with: {known}.")
    pending.retire()  # so that a fault of an --async cell shows
    if command == "error":
        unreported.query_gpus()
    COMMANDS[command]()
    if command in ("", "error", "panel"):  # these have shown it
        health.take_unreported()
