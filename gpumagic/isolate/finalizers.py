"""The finalizers of objects that belong to the notebook, which the worker's copies must not run."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any


class Finalizers:
    """The classes of one cell's copies that have a `__del__`."""

    def __init__(self) -> None:
        self._originals: dict[type, Any] = {}

    def disown(self, copies: Iterable[object]) -> None:
        identities = {id(each): type(each) for each in copies}
        for kind in {base for each in set(identities.values()) for base in each.__mro__}:
            if hasattr(vars(kind).get("__del__"), "__code__"):
                self._originals.setdefault(kind, vars(kind)["__del__"])
        for finalize in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if (alive := finalize.peek()) and id(alive[0]) in identities:
                finalize.detach()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """A block in which to drop the copies."""
        for kind in self._originals:
            kind.__del__ = _nothing  # type: ignore[attr-defined]
        try:
            yield
        finally:
            if self._originals:
                gc.collect()
            for kind, original in self._originals.items():
                kind.__del__ = original  # type: ignore[attr-defined]


def _nothing(self: object) -> None:
    pass
