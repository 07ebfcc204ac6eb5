"""Things that the user should hear about, though nothing failed."""

import sys
from collections.abc import Hashable

_said: set[Hashable] = set()


def say(text: str) -> None:
    print(f"gpumagic: {text}", file=sys.stderr)


def say_once(topic: Hashable, text: str) -> None:
    if topic not in _said:
        _said.add(topic)
        say(text)
