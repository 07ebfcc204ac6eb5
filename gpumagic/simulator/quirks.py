"""What CUDA leaves open, answered the inconvenient way. Each switch is off unless it is named."""

from collections.abc import Sequence
from dataclasses import dataclass, fields


@dataclass
class Quirks:
    # After a failed assert the GPU works on, and the host learns of it only when it asks.
    marks_after_assert: bool = False
    # A value write is refused unless its stream's context is current.
    marks_need_context: bool = False
    # Retaining, setting, pushing and asking about a dead context return its error.
    sticky_context_calls: bool = False
    # Loading a kernel waits for those that are running on its GPU.
    lazy_loading: bool = False
    # A fault ends only its own GPU's context.
    others_survive: bool = False
    # A GPU that a fault has reached can still be given a context, which is dead from the start.
    # With `others_survive` a fault reaches no other GPU, so test this one without that one.
    contexts_born_dead: bool = False
    # The driver's asynchronous copy to pageable memory returns before the bytes have arrived.
    pageable_copies_lag: bool = False
    # The calls on a stream that cuda.h lets fail with 201 do so on a thread with no context.
    streams_need_context: bool = False

    @classmethod
    def named(cls, names: Sequence[str]) -> "Quirks":
        chosen = [field.name for field in fields(cls)] if list(names) == ["all"] else names
        return cls(**dict.fromkeys(chosen, True))
