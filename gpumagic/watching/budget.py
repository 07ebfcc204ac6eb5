"""The budget of one cell's marks, which keeps a tight loop of launches fast."""

from types import CodeType, FrameType

EXACT_CALLS = 1000
_TIME_PER_MARK_TIME = 50  # so that marks take 2% of the time


class Place:
    """The innermost line of some watched calls."""

    __slots__ = ("can_look_inside", "code", "count", "is_suspect", "timed_until")

    def __init__(self, code: CodeType | None) -> None:
        self.code = code  # kept, since its id is in the key
        self.count = 0
        self.can_look_inside = False  # --check would launch an instrumented copy of its kernel
        self.is_suspect = False  # a check has found its last launch wrong
        self.timed_until = 0.0  # it was last seen under a timer, and is taken to be until then

    def note_timer(self, now: float, seconds: float) -> None:
        """Notes that a look at the stack, which took that long, has found a timer."""
        self.timed_until = now + seconds * _TIME_PER_MARK_TIME


class Budget:
    """The calls that a cell has made, and when it can next afford to mark one."""

    def __init__(self) -> None:
        self.calls = 0
        self.next_mark = 0.0  # on the clock of perf_counter
        self._places: dict[tuple[object, ...], Place] = {}
        self._marked = 0

    def count(self, name: str, frame: FrameType | None) -> Place:
        """Counts a call from that frame, and returns its place."""
        key = (name,) if frame is None else (name, id(frame.f_code), frame.f_lasti)
        place = self._places.get(key) or self._places.setdefault(key, Place(frame and frame.f_code))
        place.count += 1
        self.calls += 1
        return place

    def charge(self, seconds: float, now: float) -> None:
        """Pays for a call's marks. Time that was not spent can be spent later."""
        self._marked += 1
        if self._marked >= EXACT_CALLS:
            self.next_mark = (self.next_mark or now) + seconds * _TIME_PER_MARK_TIME
