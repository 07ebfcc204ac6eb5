"""Finds the compiler's messages behind the error of an extension that did not build."""

import re
import subprocess
import traceback
from collections.abc import Iterator

from ...core.notices import say
from ..library import BuildError

# As nvcc and g++ write them: `file(3): error: text`, and `file:3:5: error: text`.
_AT_A_LINE = re.compile(
    r"(?m)^(/[^:(\n]+)[(:](\d+)[):\d]*: (?:fatal |catastrophic )?error[^:]*: (.*)"
)
# As nvcc, ptxas and the linker write those that have no line in the source.
_ELSEWHERE = re.compile(r"(?m)^(?:\w+ (?:.*, line \d+; )?(?:fatal|error) +: |\S*ld: )(.*)")


def of(error: RuntimeError) -> Iterator[BuildError]:
    """Yields each message once. That can take as long as the build has."""
    output = str(error).partition(": ")[2] or _output_of_another_build(error)
    found = [BuildError(words, file, int(n)) for file, n, words in _AT_A_LINE.findall(output)]
    yield from dict.fromkeys(found or map(BuildError, _ELSEWHERE.findall(output)))


def _output_of_another_build(error: RuntimeError) -> str:
    """Repeats the failed steps of a build with verbose=True, whose output PyTorch does not keep."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not (folder := frames[-1].f_locals.get("build_directory")):
        return ""  # the error comes from another process
    say("repeating the failed step, since verbose=True keeps none of the compiler's output.")
    try:
        build = subprocess.run(
            ["ninja"], cwd=folder, capture_output=True, text=True, errors="replace"
        )
    except (OSError, KeyboardInterrupt):  # the ordinary traceback is shown then
        return ""
    return build.stdout
