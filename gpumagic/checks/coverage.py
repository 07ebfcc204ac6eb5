"""Which kernels --check has looked inside: fully, partly or not at all."""

import enum

from ..core.symbols import demangled
from ..session import session

_MOST_NAMES = 12


class Coverage(enum.Enum):
    """How much of a kernel was checked."""

    FULL = "checked fully"
    PARTIAL = "checked partly"
    NONE = "not checked inside"


# For each kernel's name, the coverage of its latest launch, and why that was not full.
_kernels: dict[str, tuple[Coverage, str]] = {}


def note(kernel: str, coverage: Coverage, reason: str = "") -> None:
    if not _kernels:
        session.undo.callback(_kernels.clear)
    _kernels[demangled(kernel)] = coverage, reason


def describe() -> list[str]:
    """Returns a line for the kernels that were checked fully, and one for each reason why not."""
    names: dict[tuple[Coverage, str], list[str]] = {}
    for kernel, key in list(_kernels.items()):
        names.setdefault(key, []).append(kernel)
    lines = []
    for coverage, reason in sorted(names, key=lambda key: list(Coverage).index(key[0])):
        kernels = names[coverage, reason]
        listed = ", ".join(kernels[:_MOST_NAMES])
        if kernels[_MOST_NAMES:]:
            listed += f" and {len(kernels) - _MOST_NAMES} more"
        lines.append(f"{coverage.value}: {listed}" + (f" ({reason})" if reason else ""))
    return lines
