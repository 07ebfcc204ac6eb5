"""GPU health: which GPUs have died, of which fault, and whether the user has been told."""

from collections.abc import Iterable
from dataclasses import dataclass

from .device import Device
from .report import Report


@dataclass(eq=False)
class Death:
    """One fatal fault."""

    report: Report
    is_shown: bool = False


class GpuHealth:
    """The fatal faults of this process. A driver may leave the other GPUs alive after one."""

    def __init__(self) -> None:
        self.dead: dict[Device, Death] = {}
        self.latest: Death | None = None
        # The GPUs that got a context after a fatal fault, and are taken to have died of it.
        self.born_dead: set[Device] = set()
        self.unreported: Death | None = None  # found by a query, and raised by no call so far
        self.is_in_doubt = False  # a destructor has had a fatal error since the last query

    def add(self, report: Report, killed: Iterable[Device]) -> None:
        """Notes a fatal fault, and the GPUs that have died of it."""
        self.latest = Death(report)
        self.dead.update(dict.fromkeys(killed, self.latest))

    def add_born_dead(self, device: Device) -> None:
        """Notes that the latest fault has reached a GPU that was not in use at the time."""
        if self.latest is not None:
            self.dead[device] = self.latest
            self.born_dead.add(device)

    def take_unreported(self) -> Death | None:
        """Returns the unreported fault, if there is one. The caller must report it."""
        death, self.unreported = self.unreported, None
        return death


health = GpuHealth()
