"""Tab completion on the magics' lines. It starts no CUDA."""

from typing import Any

from IPython.core.error import TryNext

_MAGICS = ("%%device", "%device", "%gpu")


class Completion:
    """The completers of one shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        for magic in _MAGICS:
            shell.set_hook("complete_command", _complete, str_key=magic)

    def remove(self) -> None:
        for magic in _MAGICS:
            self._shell.strdispatchers["complete_command"].strs.pop(magic, None)


def _complete(shell: Any, event: Any) -> list[str]:
    line: str = event.text_until_cursor
    words = line.split()
    typed = "" if line[-1:].isspace() else words.pop()
    if not words or "$" in typed or "{" in typed:
        raise TryNext
    flag, equals, value = typed.partition("=")
    if equals:
        words, typed = [*words, flag], value
    typed = typed.rpartition(",")[2]
    options = _after_gpu(words) if words[0] == "%gpu" else _in_header(shell, words, typed)
    # IPython replaces only the text after its last delimiter, and a colon is one.
    kept = max(len(typed) - len(event.symbol), 0)
    return [option[kept:] for option in options if option.startswith(typed)]


def _after_gpu(words: list[str]) -> list[str]:
    from .commands import COMMANDS

    given = words[1:]
    paths = [command.split() for command in COMMANDS]
    return sorted({p[len(given)] for p in paths if p[: len(given)] == given and p != given})


def _in_header(shell: Any, words: list[str], typed: str) -> list[str]:
    from ..libraries import recognise
    from ..runtime import devices, streams
    from .header import FLAGS

    if words[-1] == "--priority":
        return ["high", "normal"]
    if FLAGS.get(words[-1]):
        nothing = ["none"] if words[-1] == "--after" else []
        variables = [name for name, value in shell.user_ns.items() if recognise.is_stream(value)]
        return sorted({*streams.names(), *nothing, *(name for name in variables if name[0] != "_")})
    flags = [flag for flag in FLAGS if flag not in words]
    if len(words) > 1 or typed.startswith("-"):
        return flags
    gpus = [f"cuda:{index}" for index in range(devices.device_count())]
    off = ["off"] if words[0] == "%device" else []
    return ["cpu", *gpus, "all", "auto", "local", *off, *flags]
