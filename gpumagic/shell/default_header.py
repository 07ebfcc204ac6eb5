"""`%device`: a header for every later cell, whose device is held between cells too."""

import contextlib
import threading

from ..core.device import DeviceType
from ..core.guards import DeviceGuard, MultiStreamGuard
from ..core.health import health
from ..core.notices import say
from ..runtime.request import Plan, Request, resolve
from ..runtime.scope import open_scopes
from ..session import session
from ..watching import hooks


class DefaultHeader:
    """The header that `%device` gave, and the guards that hold its device between cells."""

    def __init__(self) -> None:
        self.text: str | None = None
        self.request: Request | None = None  # None while it is off or suspended
        self._wanted: Plan | None = None
        self._held: Plan | None = None
        self._thread: int | None = None
        # One guard per type, kept across switches: going back in between could touch GPU 0.
        self._guards: dict[DeviceType, DeviceGuard] = {}
        self._devices = contextlib.ExitStack()
        self._streams = contextlib.ExitStack()

    def describe(self) -> str:
        if self.text is None:
            return "%device is off."
        suspended = "" if self.request else "  (suspended after a fatal fault)"
        return f"%device {self.text}{suspended}"

    def start(self, text: str, request: Request) -> None:
        """Puts a header in force. One that cannot be met raises, and leaves the old one."""
        before = self.text, self.request, self._wanted
        try:
            self.text, self.request, self._wanted = text, request, resolve(request)
            self._apply_or_say()
        except Exception:
            self.text, self.request, self._wanted = before
            self.apply()
            raise

    def stop(self) -> None:
        self.text = self.request = self._wanted = None
        self._apply_or_say()

    def _apply_or_say(self) -> None:
        self.apply()
        if self._held is not self._wanted and open_scopes():
            say("this cell is under a guard of its own, so %device takes effect after it.")

    def after_cell(self) -> None:
        if self._wanted and self.request and health.dead.keys() & set(self._wanted.devices):
            if self.request.isolate or session.isolated:
                return
            self.request = None
            say("%device is suspended, so that later cells can still save what is on the host.")
        self.apply()

    def apply(self) -> None:
        """Makes the guards hold the wanted devices and streams, if they can change now."""
        # Guards nest and belong to one thread, so only that thread can, outside any scope.
        plan = self._wanted
        request = self.request or Request()
        hooks.turn_checks(self, request.is_checked, request.races)  # for other threads
        if plan is self._held or open_scopes() or self._thread not in (None, threading.get_ident()):
            return
        self._streams.close()
        self._held = None
        if plan is not None:
            self._thread = threading.get_ident()
            device = plan.devices[0]
            if device.type not in self._guards:
                self._guards[device.type] = self._devices.enter_context(DeviceGuard())
            self._held = plan._replace(streams=None)  # so that a failure below can be undone
            self._guards[device.type].set_device(device)
            for stream in plan.streams or ():  # one by one, as the fallback can mix types
                self._streams.enter_context(MultiStreamGuard([stream]))
            self._held = plan
        else:
            self._guards, self._thread = {}, None
            self._devices.close()
