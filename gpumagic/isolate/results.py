"""The worker's side of an isolated cell: what came in, and what of it has changed."""

import ctypes
import functools
import hashlib
import os
import types
from typing import Any

from ..memory.walk import is_users
from ..runtime.references import can_hold_data
from . import arena, functions, payloads, pickling, protocol, spans
from .layouts import layout_of
from .process_state import ProcessState

_MOST_HASHED = 2**24  # a larger array counts as a change


class Inputs:
    """The variables that came in. Making one puts them into the namespace."""

    def __init__(
        self, payload: payloads.Payload, box: arena.Arena, namespace: dict[str, Any]
    ) -> None:
        self._box = box
        self._namespace = namespace
        self._sent_spans = payload.spans
        self._contents = contents = payloads.unpack(payload, box, namespace)
        contents.update_in_place()
        namespace.update(contents.variables)
        self._layouts = [layout_of(array) for array in contents.arrays]
        # The notebook's side has the same list.
        self._known = [*contents.arrays, *contents.definitions, *contents.variables.values()]
        self._fixed = self._positions(len(contents.arrays) + len(contents.definitions))
        self._fingerprints = {name: self._fingerprint(v) for name, v in contents.variables.items()}
        self._states_before = self._states()

    def _states(self) -> dict[types.FunctionType, bytes | None]:
        own = [d for d in self._contents.definitions if isinstance(d, types.FunctionType)]
        return {function: self._fingerprint(functions.state_of(function)) for function in own}

    def _positions(self, count: int) -> dict[int, int]:
        """An array that was reshaped in place must come back as a new one."""
        arrays = zip(self._contents.arrays, self._layouts, strict=True)
        reshaped = {id(array) for array, layout in arrays if layout_of(array) != layout}
        return {id(v): i for i, v in enumerate(self._known[:count]) if id(v) not in reshaped}

    def _fingerprint(self, value: object) -> bytes | None:
        if not can_hold_data(value):
            return None
        packer = pickling.Packer(self._namespace, self._fixed)
        try:
            packer.dump(value)
        except Exception:
            return b"no longer travels"
        digest = hashlib.blake2b(packer.data())
        for layout in packer.layouts:  # new ones, or a state that is put in an array for pickling
            low, high = layout.extent()
            on_host = layout.gpu is None and high - low <= _MOST_HASHED
            digest.update(ctypes.string_at(low, high - low) if on_host else os.urandom(16))
        return digest.digest()

    def payload_of_error(self, error: BaseException) -> payloads.Payload | None:
        """None if it holds new arrays, since their GPU may be dead."""
        packing = payloads.Packing(self._namespace, self._fixed)
        try:
            packing.add(protocol.ERROR, error)
            packing.close()
        except Exception:
            return None
        borrowed = [block.span for block in self._contents.blocks]
        return None if packing.packer.arrays else packing.payload([], borrowed)

    def outcome(self, value: object, box: arena.Arena) -> protocol.Success:
        contents, namespace = self._contents, self._namespace
        before, fixed = contents.variables, len(contents.arrays) + len(contents.definitions)
        self._fixed = self._positions(fixed)
        same = {
            name
            for name, old in before.items()
            if self._fingerprint(old) == self._fingerprints[name]
        }
        known = {id(old): fixed + i for i, (name, old) in enumerate(before.items()) if name in same}
        known |= self._fixed
        kept = {
            name for name, old in before.items() if name in namespace and namespace[name] is old
        }
        outputs = {n: v for n, v in namespace.items() if is_users(n) and n not in kept & same}
        if value is not None:
            outputs[protocol.VALUE] = value
        why_not = functools.partial(pickling.why_not, known=known, objects=self._known)
        reasons = {name: why_not(output, namespace) for name, output in outputs.items()}
        changed = [f for f, now in self._states().items() if now != self._states_before[f]]
        states = {f: why_not(functions.state_of(f), namespace) for f in changed}
        packing = payloads.Packing(namespace, known)
        for name in (name for name, why in reasons.items() if why is None):
            packing.add(name, outputs[name])
        packing.close(contents.arrays, [function for function in changed if not states[function]])
        reasons |= {f"the state of {function.__name__}": why for function, why in states.items()}

        borrowed = [block.span for block in contents.blocks]
        written = spans.write([*borrowed, *packing.new_spans(borrowed)], box)
        return protocol.Success(
            outputs=packing.payload(written[len(borrowed) :], borrowed),
            changed=self._changed(written[: len(borrowed)], box),
            mutated=[name for name in packing.names if name in kept],
            deleted=[name for name in before if name not in namespace],
            left_behind={name: why for name, why in reasons.items() if why is not None},
            process_state=ProcessState.here(),
        )

    def _changed(self, written: list[spans.Span], box: arena.Arena) -> dict[int, spans.Span]:
        changed = {}
        with self._box.mapped() as sent, box.mapped() as now:
            for position, (old, new) in enumerate(zip(self._sent_spans, written, strict=True)):
                described = [self._layouts[member] for member in old.members]
                writable = any(layout and layout.writable for layout in described)
                if writable and not arena.same_bytes(sent + old.offset, now + new.offset, old.size):
                    changed[position] = new
        return changed
