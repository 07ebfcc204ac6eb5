"""The budget of one cell's marks, which keeps a tight loop of launches fast."""

from types import CodeType

EXACT_CALLS = 1000
_TIME_PER_MARK_TIME = 50  # so that marks take 2% of the time


class Place:
    """The innermost line of some watched calls."""

    __slots__ = ("code", "count", "timed_until", "uncounted")

    def __init__(self, code: CodeType | None) -> None:
        self.code = code  # kept, since its id is in the key
        self.count = 0
        self.uncounted = False  # some calls have shared a mark, so their stacks are not known
        self.timed_until = 0.0  # it was last seen under a timer, and is taken to be until then


class Budget:
    """The calls that a cell has made, and when it can next afford to mark one."""

    def __init__(self) -> None:
        self.calls = 0
        self.places: dict[tuple[object, ...], Place] = {}
        self.stacks: dict[tuple[object, ...], tuple[int, object]] = {}  # a count, and the stack
        self.next_mark = 0.0  # on the clock of perf_counter
        self._marked = 0

    def charge(self, seconds: float, now: float) -> None:
        """For a call that was marked. Time that was not spent can be spent later."""
        self._marked += 1
        if self._marked >= EXACT_CALLS:
            self.next_mark = (self.next_mark or now) + seconds * _TIME_PER_MARK_TIME


def until_next_look(seconds: float) -> float:
    """How long a timed call goes without a look at its stack, if one look takes that long."""
    return seconds * _TIME_PER_MARK_TIME
