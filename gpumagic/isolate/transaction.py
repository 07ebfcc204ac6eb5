"""The notebook's side of an isolated cell: send, relay, and then commit all or nothing."""

import ast
import bisect
import contextlib
import dataclasses
import importlib
import math
import os
import re
import signal
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any

from ..core import mappings
from ..core.errors import LaunchError, UsageError, is_rendered, render_as
from ..core.health import health
from ..core.notices import say, say_once
from ..faults import attached, message_stack, screen
from ..faults.explain import explain
from ..libraries import recognise
from ..marks.sites import Site
from ..memory import walk
from ..runtime import activity, pending
from ..runtime.references import can_hold_data
from ..runtime.request import Request, portable
from . import (
    arena,
    changes,
    crashes,
    needs,
    own_files,
    payloads,
    pickling,
    process,
    protocol,
    reports,
    spans,
    views,
)
from .process_state import ProcessState
from .protocol import VALUE
from .spans import Block

_TOO_LATE = "the interrupt came after the isolated cell had ended, and its changes stand."
_OTHER_HASHES = (
    "text has other hashes in the isolated worker, so a set of it comes in another order there. "
    "Use sorted(), or start Jupyter with PYTHONHASHSEED set."
)
_UNPICKLED = re.compile(r"Can't get attribute '(\w+)[\w.]*' on <module '__main__'")
_IMPORTED = "<imported>"
_one_at_a_time = threading.Lock()  # subshells share the worker


def run(shell: Any, request: Request, text: str, site: Site, since: int | None = None) -> object:
    """Runs a cell in the isolated worker, commits its changes, and returns its last value.

    `since` is its first line, if earlier ones have run.
    """
    request = portable(request)
    transaction = _Transaction(shell, request, site, since)
    try:
        wanted = needs.of_cell(ast.parse(text), list(filter(walk.is_users, shell.user_ns)))
        transaction.pack(wanted, own_files.named_in(text))
        if (
            wanted.depends_on_hashes(shell.user_ns)
            and not os.getenv("PYTHONHASHSEED", "").isdigit()
        ):
            say_once("hashes", _OTHER_HASHES)
        with _one_at_a_time, _on_the_timeline(site, request):
            worker = process.warm()
            try:
                return transaction.run(worker, text, wanted)
            except BaseException as error:
                # What its modules hold may be half changed.
                process.replace(interrupted=isinstance(error, KeyboardInterrupt))
                raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and transaction.committed:
            error.add_note(_TOO_LATE)
        elif isinstance(error, KeyboardInterrupt | UsageError) and not is_rendered(error):
            error.add_note(message_stack.note(reports.unchanged(since)))
        raise


@contextlib.contextmanager
def _on_the_timeline(site: Site, request: Request) -> Iterator[None]:
    rows = tuple((choice.device, activity.ISOLATED) for choice in request.devices)
    bar = activity.begin(site.cell, rows)
    try:
        yield
    except BaseException as error:
        explain(error)
        bar.note(error)
        raise
    finally:
        bar.finish()


class _Transaction:
    def __init__(self, shell: Any, request: Request, site: Site, since: int | None) -> None:
        self._shell = shell
        self._namespace: dict[str, Any] = shell.user_ns
        self._request = request
        self._site = site
        self._since = since
        self._packing = payloads.Packing(self._namespace)
        self._sent: dict[str, Any] = {}
        self.committed = False

    def pack(self, wanted: needs.Needs, imported: list[types.ModuleType]) -> None:
        """Packs the variables that the cell needs. Raises UsageError if one cannot travel."""
        pending.finish_all(dead_too=False)
        possible = {
            name
            for name in wanted.possible - wanted.certain
            if self._has(name) and not pickling.why_not(self._namespace[name], self._namespace)
        }
        # The first pickling finds the variables that the functions among them need.
        trial, left = payloads.Packing(self._namespace), sorted(wanted.certain | possible)
        self._sent[_IMPORTED] = imported
        trial.add(_IMPORTED, imported)
        trial.add_rest()
        left += sorted(trial.packer.globals_used(since=0))
        while left:
            name, functions = left.pop(), len(trial.packer.functions)
            if self._has(name) and name not in self._sent:
                self._sent[name] = self._namespace[name]
                try:
                    trial.add(name, self._sent[name])
                    trial.add_rest()
                except Exception as error:
                    raise payloads.cannot_travel(name, pickling.reason(error)) from None
                left += sorted(trial.packer.globals_used(since=functions))
        # Those go first, since a __setstate__ may need them.
        newest_first = reversed(self._sent)
        for name in sorted(newest_first, key=lambda n: can_hold_data(self._sent[n])):
            self._packing.add(name, self._sent[name])
        self._packing.add_rest()
        # What both met was not made just for a pickle.
        held, sent = {id(each) for each in trial.packer.objects().values()}, self._packing.packer
        self._known = {key: each for key, each in sent.objects().items() if id(each) in held}

    def _has(self, name: str) -> bool:
        if name not in self._namespace or (name.startswith("__") and name.strip("_")):
            return False
        is_ipythons = self._shell.user_ns_hidden.get(name) is self._namespace[name]
        return not (is_ipythons and name in ("get_ipython", "exit", "quit", "open"))

    def _submodules(self, wanted: needs.Needs) -> list[str]:
        """Returns the names of the modules to send, and of their submodules that are used."""
        # After `import a.b`, the variable is `a`, and importing that alone would lack `b`.
        packer = self._packing.packer
        used = wanted.attributes.union(*(f.__code__.co_names for f in packer.functions))
        found = list({module.__name__ for module in packer.modules} - {"__main__"})
        for package in found:
            found += [name for a in used if (name := f"{package}.{a}") in sys.modules]
        return found

    def run(self, worker: process.Worker, text: str, wanted: needs.Needs) -> object:
        packer = self._packing.packer
        written = spans.write(self._packing.new_spans(), worker.inbox)
        self._lent = [Block(s, [packer.arrays[i] for i in s.members]) for s in written]
        for notice in self._packing.notices("went to the isolated worker"):
            say(notice)
        if caches := ", ".join(self._packing.caches):
            say_once(
                ("caches", caches), f"the isolated worker lacks the cached results of {caches}."
            )
        worker.send(
            protocol.Job(
                text=text,
                cell=self._site.cell,
                request=self._request,
                inputs=self._packing.payload(written, [])._replace(held=list(self._known)),
                submodules=self._submodules(wanted),
                imports=sorted(wanted.imports),
                dead_gpus=[gpu.ordinal for gpu in health.dead],
                process_state=ProcessState.here(),
                future_flags=self._shell.compile.flags,
                colors=self._shell.colors,
            )
        )
        outcome = self._relay(worker)
        if isinstance(outcome, protocol.Failure):
            raise self._error_from(outcome, worker)
        worker.rest(outcome.files)
        return self._commit(outcome, worker)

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
                    raise crashes.error_for(*worker.post_mortem(), self._site, device, self._since)

    def _unpack(self, payload: payloads.Payload, worker: process.Worker) -> payloads.Contents:
        return payloads.unpack(payload, worker.outbox, self._namespace, self._known, self._lent)

    def _error_from(self, failure: protocol.Failure, worker: process.Worker) -> BaseException:
        error: BaseException = failure.stand_by
        if failure.error is not None:
            with contextlib.suppress(Exception):
                error = self._unpack(failure.error, worker).variables[payloads.ERROR]
        if isinstance(error, LaunchError):
            error.sticky = False
        outcome = reports.unchanged(self._since)
        if failure.report is not None:
            vars(error).pop("__notes__", None)  # they hold the worker's text of the report
            outcome = reports.adopt(error, failure.report, self._since).outcome
        if failure.screen is not None:
            shown = dataclasses.replace(failure.screen.report, outcome=outcome)
            # The traceback has stayed in the worker.
            style = screen.style_of(self._shell)._replace(has_magics=False)
            lines = [screen.render(failure.screen._replace(report=shown), style)]
        else:
            lines = [*failure.traceback, message_stack.note(outcome)]
        if (unsent := _UNPICKLED.search(str(failure.stand_by))) and self._has(unsent[1]):
            fix = f"the worker gets only what the cell names. Add a line with just {unsent[1]}"
            lines.append(message_stack.remedy(fix))
        if isinstance(error, SyntaxError):  # IPython draws these itself, from the file
            error.filename = self._site.file
        attached.mark_explained(error)
        if failure.traceback:
            render_as(error, lines)
        return error

    def _commit(self, success: protocol.Success, worker: process.Worker) -> object:
        # All that can fail comes first.
        for name in success.imported:
            with contextlib.suppress(ImportError):  # the path is put right below
                importlib.import_module(name)
        contents = self._unpack(success.outputs, worker)
        self._refuse_read_only([self._lent[position] for position in success.changed])
        value = contents.variables.pop(VALUE, None)
        replaced = contents.variables.pop(protocol.REPLACED)
        successors = {id(self._known[key]): new for key, new in replaced.items()}
        rebound = {
            name: successors[id(old)]
            for name, old in list(self._namespace.items())
            if id(old) in successors and walk.is_users(name)
        }
        with _uninterrupted():
            self.committed = True
            with worker.inbox.mapped() as old, worker.outbox.mapped() as new:
                for position, changed in success.changed.items():
                    gpu, address, size, _, offset = self._lent[position].span
                    arena.upload_changes(old + offset, new + changed.offset, gpu, address, size)
                    for array in self._lent[position].owners:
                        recognise.of(array).transfer.note_write(array)
            changes.apply(contents.changes)
            success.process_state.adopt()
            self._namespace.update(rebound | contents.variables)
            for name in success.deleted:
                self._namespace.pop(name, None)
            for box in (worker.inbox, worker.outbox):
                box.resize(0)
            for notice in success.notices:
                say(notice)
            for holder, old_one in self._holders(successors).items():
                relation = "holds" if id(old_one) in successors else "shows"
                say(
                    f"{holder} still {relation} the old {type(old_one).__name__}, which the cell "
                    "changed, but which can only come back as a new object."
                )
        return value

    def _holders(self, identities: Collection[int]) -> dict[str, object]:
        """Returns the variables that hold one of those objects, or a view of one."""

        def holds(value: object) -> bool:
            return any(id(each) in identities for each in (value, *views.bases_of(value)))

        roots = walk.users_variables(self._namespace) if identities else []
        return dict(walk.Search(self._namespace).find(roots, holds))

    def _refuse_read_only(self, blocks: list[Block]) -> None:
        """Raises UsageError if one of the blocks lies in read-only host memory."""
        # PyTorch writes to such memory without asking, which crashes a process.
        on_host = [block for block in blocks if block.span.gpu is None]
        ranges = sorted(mappings.read_only()) if on_host else []
        for block in on_host:
            after = bisect.bisect(ranges, (block.span.address, math.inf))
            if after and block.span.address < ranges[after - 1][1]:
                name = next(iter(self._holders({id(each) for each in block.owners})), "an array")
                raise UsageError(
                    f"The cell wrote to {name}, whose memory is read-only, as a memory map's can "
                    "be. Copy it first, as with .clone()."
                )


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignores Ctrl-C during a block, and says afterwards if one came."""
    # It comes too late to stop the cell, and must not leave it half applied.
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
        say(_TOO_LATE)
