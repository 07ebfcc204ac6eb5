"""Waiting that Ctrl-C can break."""

import time
from collections.abc import Callable

_SHORTEST_SLEEP, _LONGEST_SLEEP = 20e-6, 0.05


def poll(done: Callable[[], bool]) -> None:
    """Sleeps 1% of the time waited so far: it ends at most that late, and long work costs no CPU."""
    start = time.perf_counter()
    while not done():
        waited = time.perf_counter() - start
        time.sleep(min(max(waited / 100, _SHORTEST_SLEEP), _LONGEST_SLEEP))
