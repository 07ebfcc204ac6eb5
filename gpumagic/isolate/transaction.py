"""The notebook's side of an isolated cell: send, relay, and then commit all or nothing."""

import ast
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..core.errors import LaunchError, render_as
from ..core.notices import say
from ..faults import report
from ..marks.sites import Site
from ..memory import walk
from ..runtime import pending
from ..runtime.references import can_hold_data
from ..runtime.request import Request, portable
from . import arena, crashes, needs, payloads, pickling, process, protocol, spans
from .process_state import ProcessState
from .protocol import ERROR, VALUE
from .spans import Block

_NEVER_SENT = ("get_ipython", "exit", "quit", "open")
_one_at_a_time = threading.Lock()  # subshells share the worker


def run(shell: Any, request: Request, text: str, site: Site) -> object:
    """Returns the cell's last value."""
    transaction = _Transaction(shell, portable(request), site)
    wanted = needs.of_cell(ast.parse(text))
    transaction.pack(wanted)
    with _one_at_a_time:
        worker = process.warm()
        try:
            return transaction.run(worker, text, wanted)
        except BaseException:
            process.stop()  # what its modules hold may be half changed
            raise


class _Transaction:
    def __init__(self, shell: Any, request: Request, site: Site) -> None:
        self._shell = shell
        self._namespace: dict[str, Any] = shell.user_ns
        self._request = request
        self._site = site
        self._packing = payloads.Packing(self._namespace)
        self._sent: dict[str, Any] = {}

    def pack(self, wanted: needs.Needs) -> None:
        """Raises UsageError for a variable that cannot travel."""
        pending.finish_all(dead_too=False)
        possible = {
            name
            for name in wanted.possible - wanted.certain
            if self._has(name) and not pickling.why_not(self._namespace[name], self._namespace)
        }
        packer, left = self._packing.packer, sorted(wanted.certain | possible)
        # A variable inside an input may change through it, so it is an input too.
        variables = walk.users_variables(self._namespace)
        packer.watched = {id(value): name for name, value in variables if can_hold_data(value)}
        while left:
            name, functions = left.pop(), len(packer.functions)
            if self._has(name) and name not in self._sent:
                self._sent[name] = self._namespace[name]
                try:
                    self._packing.add(name, self._sent[name])
                except Exception as error:
                    raise payloads.cannot_travel(name, pickling.reason(error)) from None
                left += sorted(packer.globals_used(since=functions))
                left += packer.met
                packer.met.clear()
        self._packing.close()

    def _has(self, name: str) -> bool:
        special = name in _NEVER_SENT or (name.startswith("__") and name.strip("_"))
        return name in self._namespace and not special

    def _submodules(self, wanted: needs.Needs) -> list[str]:
        """After `import a.b`, the variable is `a`, and importing that alone would lack `b`."""
        packer = self._packing.packer
        used = wanted.attributes.union(*(f.__code__.co_names for f in packer.functions))
        found = list({module.__name__ for module in packer.modules})
        for package in found:
            found += [name for a in used if (name := f"{package}.{a}") in sys.modules]
        return found

    def run(self, worker: process.Worker, text: str, wanted: needs.Needs) -> object:
        packer = self._packing.packer
        written = spans.write(self._packing.new_spans(), worker.inbox)
        self._lent = [Block(s, [packer.arrays[i] for i in s.members]) for s in written]
        self._known = [*packer.arrays, *packer.definitions, *self._sent.values()]
        worker.send(
            protocol.Job(
                text=text,
                cell=self._site.cell,
                request=self._request,
                inputs=self._packing.payload(written, []),
                submodules=self._submodules(wanted),
                process_state=ProcessState.here(),
                future_flags=self._shell.compile.flags,
                colors=self._shell.colors,
            )
        )
        outcome = self._relay(worker)
        if isinstance(outcome, protocol.Failure):
            raise self._error_from(outcome, worker)
        value = self._commit(outcome, worker)
        for box in (worker.inbox, worker.outbox):
            box.resize(0)
        return value

    def _relay(self, worker: process.Worker) -> protocol.Success | protocol.Failure:
        while True:
            match worker.receive():
                case protocol.Text(stream, text):
                    getattr(sys, stream).write(text)
                case protocol.Display(method, arguments):
                    getattr(self._shell.display_pub, method)(**arguments)
                case protocol.Success() | protocol.Failure() as outcome:
                    return outcome
                case _:
                    device = self._request.devices[0].device
                    raise crashes.error_for(*worker.post_mortem(), self._site, device)

    def _unpack(self, payload: payloads.Payload, worker: process.Worker) -> payloads.Contents:
        return payloads.unpack(payload, worker.outbox, self._namespace, self._known, self._lent)

    def _error_from(self, failure: protocol.Failure, worker: process.Worker) -> BaseException:
        error: BaseException = failure.stand_by
        if failure.error is not None:
            with contextlib.suppress(Exception):
                error = self._unpack(failure.error, worker).variables[ERROR]
        lines = list(failure.traceback)
        if lines and report.ISOLATED not in "".join(lines):
            lines.append(report.ISOLATED)
        if isinstance(error, LaunchError):
            error.sticky = False
        if failure.record is not None:
            verdict = report.adopt(error, failure.record)
            lines = [line.replace(report.ISOLATED, verdict) for line in lines]
        if isinstance(error, SyntaxError):  # IPython draws these itself, from the file
            error.filename = self._site.file
        report.mark_explained(error)
        if lines:
            render_as(error, lines)
        return error

    def _commit(self, success: protocol.Success, worker: process.Worker) -> object:
        # All that can fail comes first.
        contents = self._unpack(success.outputs, worker)
        value = contents.variables.pop(VALUE, None)
        aliases = {id(self._sent[name]): contents.variables[name] for name in success.mutated}
        rebound = {
            name: aliases[id(old)]
            for name, old in list(self._namespace.items())
            if id(old) in aliases and walk.is_users(name)
        }
        with _uninterrupted(), worker.outbox.mapped() as start:
            for position, changed in success.changed.items():
                span = self._lent[position].span
                arena.upload(start + changed.offset, span.gpu, span.address, span.size)
            contents.update_in_place()
            success.process_state.adopt()
            self._namespace.update(rebound | contents.variables)
            for name in success.deleted:
                self._namespace.pop(name, None)
        for name, why in success.left_behind.items():
            say(f"{name} could not come back from the isolated worker: {why}.")
        self._warn_of_stale_holders(success.mutated)
        return value

    def _warn_of_stale_holders(self, rebound: list[str]) -> None:
        old = {id(self._sent[name]): name for name in rebound}
        roots = walk.users_variables(self._namespace) if old else []
        found = walk.Search(self._namespace).find(roots, lambda value: id(value) in old)
        for holder, name in dict.fromkeys((holder, old[id(value)]) for holder, value in found):
            say(f"{name} came back as a new object, and {holder} still holds the old one.")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C now comes too late to stop the cell, and must not leave it half applied."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    came: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: came.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if came:
        say("the interrupt came after the isolated cell had ended, and its changes stand.")
