"""Waiting that Ctrl-C can break."""

import time
from collections.abc import Callable

_SHORTEST_SLEEP, _LONGEST_SLEEP = 20e-6, 0.05


def poll(done: Callable[[], bool]) -> None:
    """Sleeps 1% of the time waited so far: it ends that late at most, and spins no core."""
    start = time.perf_counter()
    while not done():
        waited = time.perf_counter() - start
        time.sleep(min(max(waited / 100, _SHORTEST_SLEEP), _LONGEST_SLEEP))
