"""The one policy for a bug of gpumagic's own, hit while it watches or checks the user's code.

The user's code runs on, one notice says what was lost, and the traceback goes to the `gpumagic`
logger. With GPUMAGIC_RAISE=1, as in the tests, the bug is raised instead.
"""

import contextlib
import logging
import os
from collections.abc import Iterator

from .notices import say_once

_logger = logging.getLogger("gpumagic")
_logger.addHandler(logging.NullHandler())  # or Python prints the traceback under the notice
_logged: set[tuple[str, type]] = set()


def log(error: BaseException) -> None:
    _logger.error("gpumagic went on after an error of its own", exc_info=error)


def contain(lost: str, error: Exception) -> None:
    """Applies the policy to an error. `lost` is a clause such as "a call was not checked"."""
    if os.environ.get("GPUMAGIC_RAISE") == "1":
        raise error
    if (lost, type(error)) not in _logged:
        _logged.add((lost, type(error)))
        log(error)
    reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    say_once(
        ("bug", lost),
        f"{lost}, because of an error in gpumagic ({reason}). Your code ran all the same. "
        'The "gpumagic" logger has the traceback.',
    )


@contextlib.contextmanager
def contained(lost: str) -> Iterator[None]:
    """Applies the policy to whatever a block raises."""
    try:
        yield
    except Exception as error:
        contain(lost, error)
