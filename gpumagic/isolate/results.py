"""The worker's side of an isolated cell: what came in, and what of it has changed."""

import functools
import sys
from collections.abc import Collection
from typing import Any

from IPython.display import display

from ..libraries import registry
from ..memory import walk
from . import arena, changes, own_files, payloads, pickling, protocol, spans
from .changes import Change
from .finalizers import Finalizers
from .process import edit_times
from .snapshots import CannotPatchError, Snapshot, is_shared_by_name

_NOT_HISTORY = ("open", "exit", "quit", "In", "Out")  # IPython's own, unless the user binds them


class Inputs:
    """The variables that came in. Making one puts them into the namespace."""

    def __init__(
        self,
        payload: payloads.Payload,
        box: arena.Arena,
        namespace: dict[str, Any],
        finalizers: Finalizers,
    ) -> None:
        self._box, self._namespace, self._finalizers = box, namespace, finalizers
        self._sent_spans = payload.spans
        self._contents = contents = payloads.unpack(payload, box, namespace)
        changes.apply(contents.changes)
        self._before, self._modules = dict(namespace), set(own_files.all_modules())
        finalizers.disown(contents.objects.values())
        held = payloads.objects_held(contents.variables, namespace)
        self._known = known = pickling.Known(
            namespace,
            {
                key: contents.objects[key]
                for key in payload.held
                if key in contents.objects and id(contents.objects[key]) in held
            },
        )
        self._snapshots = [
            Snapshot(each, known)
            for each in known.objects.values()
            if not is_shared_by_name(each, namespace)
        ]

    def payload_of_error(self, error: BaseException) -> payloads.Payload | None:
        """Packs the error for the notebook, or returns None if it cannot travel."""
        # One that holds new arrays cannot, since their GPU may be dead.
        packing = payloads.Packing(self._namespace, self._known.keys)
        try:
            packing.add(payloads.ERROR, error)
            packing.add_rest()
        except Exception:
            return None
        borrowed = [block.span for block in self._contents.blocks]
        return None if packing.packer.arrays else packing.payload([], borrowed)

    def _changes(self) -> tuple[list[Change], dict[int, object]]:
        """Returns the changes to make in place and, by key, the objects to replace."""
        # The holders of a replaced object then count as changed.
        replaced: dict[int, object] = {}
        while True:
            found, count = list[Change](), len(replaced)
            for snapshot in reversed(self._snapshots):  # the held before their holders
                if id(snapshot.target) in self._known.keys:
                    try:
                        found += snapshot.changes(lambda value: not self._why_not(value))
                    except CannotPatchError:
                        replaced[self._known.keys.pop(id(snapshot.target))] = snapshot.target
            if len(replaced) == count:
                return found, replaced

    def _why_not(self, value: object, dead: Collection[int] = ()) -> str | None:
        return pickling.why_not(value, self._namespace, self._known, dead)

    def _holder(self, target: object) -> str:
        roots = walk.users_variables(self._namespace)
        found = walk.Search(self._namespace).find(roots, lambda value: value is target)
        return next((name for name, _ in found), f"an object of type {type(target).__name__}")

    def outcome(self, value: object, box: arena.Arena, job: protocol.Job) -> protocol.Success:
        namespace, before = self._namespace, self._before
        outputs = {
            name: now
            for name, now in namespace.items()
            if before.get(name, self) is not now and (walk.is_users(name) or name in _NOT_HISTORY)
        }
        if value is not None:
            outputs[protocol.VALUE] = value
        made, replaced = self._changes()
        why_not = functools.partial(self._why_not, dead=job.dead_gpus)
        left_behind = {}
        if why_not((outputs, made, replaced)):
            left_behind = {name: why for name in outputs if (why := why_not(outputs[name]))}
            outputs = {name: v for name, v in outputs.items() if name not in left_behind}
            parts = [part for change in made for part in _parts(change)]
            reasons = [(part.target, why_not(part)) for part in parts]
            made = [part for part, (_, why) in zip(parts, reasons, strict=True) if not why]
            reasons += [(each, why_not(each)) for each in replaced.values()]
            left_behind |= {f"a change to {self._holder(t)}": why for t, why in reasons if why}
            replaced = {key: each for key, each in replaced.items() if not why_not(each)}
        if left_behind.pop(protocol.VALUE, None):
            display(value)
        packing = payloads.Packing(namespace, self._known.keys)
        for name, output in {**outputs, protocol.REPLACED: replaced}.items():
            packing.add(name, output)
        imported = [each for each in own_files.all_modules() if each not in self._modules]
        packing.add_rest([*made, *packing.state_of(imported)])
        self._finalizers.disown([*packing.packer.objects().values(), *self._known.trial_copies])

        borrowed = [block.span for block in self._contents.blocks]
        written = spans.write([*borrowed, *packing.new_spans(borrowed)], box)
        notices = [
            f"{name} could not come back from the isolated worker: {why}."
            for name, why in left_behind.items()
        ]
        notices += filter(None, (library.transfer.left_behind() for library in registry.LIBRARIES))
        return protocol.Success(
            outputs=packing.payload(written[len(borrowed) :], borrowed),
            changed=self._changed(written[: len(borrowed)], box),
            deleted=[n for n in self._contents.variables if n in before and n not in namespace],
            imported=[name for name in job.imports if name in sys.modules],
            notices=notices + packing.notices("came back", self._known.objects.values()),
            files=edit_times(vars(each)["__file__"] for each in own_files.all_modules()),
            process_state=job.process_state.since(),
        )

    def _changed(self, written: list[spans.Span], box: arena.Arena) -> dict[int, spans.Span]:
        with self._box.mapped() as sent, box.mapped() as now:
            return {
                position: new
                for position, (old, new) in enumerate(zip(self._sent_spans, written, strict=True))
                if not arena.same_bytes(sent + old.offset, now + new.offset, old.size)
            }


def _parts(change: Change) -> list[Change]:
    """Splits a change by attribute or entry, so one that cannot travel holds back no other."""
    if change.kind == "fields":
        singles = [change._replace(written={k: v}, removed=()) for k, v in change.written.items()]
        return [change._replace(written={}), *singles]
    if change.kind == "mapping":
        singles = [change._replace(written=[pair], removed=()) for pair in change.written]
        return [change._replace(written=[]), *singles]
    return [change]
