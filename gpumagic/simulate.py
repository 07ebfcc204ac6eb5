"""`gpumagic simulate`: runs a script, a module or a command on simulated GPUs."""

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import simulator
from .core.errors import UsageError
from .core.notices import say
from .run import become, is_command


def simulate(gpus: int, words: Sequence[str]) -> NoReturn:
    """Becomes the program, so that its signals and its status are its own."""
    if not 1 <= gpus <= simulator.MOST_GPUS:
        raise UsageError(f"--gpus takes a number from 1 to {simulator.MOST_GPUS}")
    if not words:
        raise UsageError("name a script, a command, or -m MODULE")
    # The commands of gpumagic's own environment come first, even if that is not activated.
    beside = shutil.which(words[0], path=os.path.dirname(sys.executable))
    if beside and not os.path.exists(words[0]):
        words = [beside, *words[1:]]
    elif words[0] == "-m" or (os.path.exists(words[0]) and not is_command(words[0])):
        words = [sys.executable, *words]
    elif not is_command(words[0]):
        raise UsageError(f"there is no file {words[0]!r}, and no such command")
    try:
        simulator.require_tools()
        if simulator.GPUS not in os.environ:
            simulator.install(gpus)  # compiles it here, where a failure can stop the program
    except simulator.UnavailableError as error:
        raise UsageError(str(error)) from None
    simulator.pass_on(gpus)
    say(simulator.notice(gpus))
    become(words)
