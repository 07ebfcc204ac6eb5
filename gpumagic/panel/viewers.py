"""Whether anyone is looking at a panel, from what its views report."""

import time

LEASE = 30.0  # seconds. A view in sight reports every 10, and a page that crashes says nothing.
_MOST_VIEWS = 32
_UNHEARD = ""


class Viewers:
    """A panel's views. A new panel counts as in sight: its first report may be behind a cell."""

    def __init__(self) -> None:
        # When each view last said that it was in sight. None if it is out of sight.
        self._views: dict[str, float | None] = {_UNHEARD: time.monotonic()}

    def report(self, view: str, state: str) -> None:
        """Records what a view says of itself: `state` is `visible`, `hidden` or `gone`."""
        views = {name: seen for name, seen in self._views.items() if name not in (view, _UNHEARD)}
        if state != "gone":
            views[view] = time.monotonic() if state == "visible" else None
        self._views = dict(list(views.items())[-_MOST_VIEWS:])

    def forget_unclaimed(self) -> None:
        """Stops counting the panel as in sight just for being new."""
        self._views = {name: seen for name, seen in self._views.items() if name != _UNHEARD}

    def exist(self) -> bool:
        """Whether the panel has any view, in sight or not, or may yet have its first."""
        return bool(self._views)

    def present(self, shell_is_busy: bool) -> bool:
        """Whether any view may be in sight."""
        # Reports wait behind a cell or a button's action, so until that ends every view counts.
        if shell_is_busy:
            return self.exist()
        now = time.monotonic()
        return any(seen is not None and now - seen < LEASE for seen in self._views.values())
