"""Things that the user should hear about, though nothing failed."""

import sys
from collections.abc import Hashable
from typing import TextIO

_said: set[Hashable] = set()


def say(text: str) -> None:
    print(f"gpumagic: {text}", file=sys.stderr)


def say_once(topic: Hashable, text: str) -> None:
    if topic not in _said:
        _said.add(topic)
        say(text)


def encodable(text: str, stream: TextIO) -> str:
    """Escapes what the stream cannot encode, as in a path, a setting or a kernel's name."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
