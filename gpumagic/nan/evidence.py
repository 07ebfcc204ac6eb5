"""What the values of an operation that produced a NaN or an infinity show, and what would help."""

import itertools
import math
import re
import sys
from typing import Any, NamedTuple

from . import probes

_DOMAINS = {
    "sqrt|rsqrt|std|norm|linalgvectornorm|cdist": (
        "a square root needs an input above 0, and its gradient is infinite at 0. Clamp the "
        "input, as in sqrt(x.clamp(min=1e-12))"
    ),
    "log|log2|log10|log1p": (
        "a logarithm needs an input above 0. Clamp the input, or use log_softmax or logsigmoid in "
        "place of the logarithm of a probability"
    ),
    "pow": (
        "a fractional or negative power needs a base above 0, and so does its gradient. Clamp the "
        "base, as in x.clamp(min=1e-12)"
    ),
    "acos|asin|atanh": (
        "its input must lie strictly between -1 and 1, where its gradient is finite. Clamp it, as "
        "in x.clamp(-1 + 1e-6, 1 - 1e-6)"
    ),
}
WHERE = (
    "the backward pass also goes through the branch of where() that was not taken. Make that "
    "branch's input safe first, as in log(torch.where(x > 0, x, 1))"
)
_FLOAT16 = "float16 ends at 65,504. Use bfloat16, or keep this layer in float32"
_ADAM = (
    "the optimizer's eps, and squares of small gradients, round to 0 in float16. Keep the weights "
    "in float32 and use autocast, or use bfloat16"
)
_SMALLEST_FLOAT16 = 2**-24
_DIVISIONS = ("div", "reciprocal", "addcdiv")


class Birth(NamedTuple):
    """A call whose output has a bad value of a kind that its inputs lack."""

    name: str  # such as `log`, with no `_foreach_` and no trailing underscore
    args: tuple[Any, ...]
    inputs: list[Any]  # those that the call has not overwritten
    output: Any
    is_nan: bool
    is_pointwise: bool  # and has overwritten none of its inputs
    node: str  # in a backward pass, such as `SqrtBackward0`
    eps: object  # in an optimizer's update


def describe(birth: Birth) -> str:
    """Returns how many outputs are bad, and the values that they came from."""
    output = birth.output
    is_bad = output.isnan() if birth.is_nan else output.isinf()
    count, value = int(is_bad.sum()), "NaN" if birth.is_nan else "infinite"
    dtype = str(output.dtype).removeprefix("torch.")
    text = (
        f"{count:,} of {output.numel():,} {dtype} outputs {'is' if count == 1 else 'are'} {value}."
    )
    if output.numel() == 1:
        text = f"Its {dtype} result is {value}."
    if birth.is_pointwise and (values := _values_at(birth, probes.first_position(is_bad))):
        return f"{text} One is {birth.name}({values})."
    ranges = [_range(each) for each in birth.inputs]
    if ranges := [each for each in ranges if each is not None]:
        low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
        text += f" The finite inputs ranged from {low:.4g} to {high:.4g}."
    return text


def _values_at(birth: Birth, position: tuple[int, ...]) -> str:
    torch, values = sys.modules["torch"], []
    for each in birth.args:
        if torch.is_tensor(each):
            each = probes.value_at(each, birth.output.shape, position)
        if isinstance(each, int | float):
            values.append(f"{each:.7g}")
    return ", ".join(values)


def _range(tensor: Any) -> tuple[float, float] | None:
    finite = tensor[tensor.isfinite()]
    return (finite.min().item(), finite.max().item()) if finite.numel() else None


def remedy_for(birth: Birth) -> str:
    """Returns the help that the call's values support, or an empty string."""
    torch, name = sys.modules["torch"], birth.name
    is_half = birth.output.dtype is torch.float16
    if "empty" in name:
        return "that memory was never initialised. Use torch.zeros(), or a function of nn.init"
    if is_half and isinstance(birth.eps, float) and birth.eps < _SMALLEST_FLOAT16:
        return _ADAM
    function = birth.node.partition("Backward")[0].lower() or name
    for names, remedy in _DOMAINS.items():
        if (
            re.fullmatch(names, function)
            and (birth.node or name != "std")
            and _is_at_an_edge(birth)
        ):
            # Smaller margins would be rounded away.
            if birth.output.element_size() == 2:
                return remedy.replace("1e-12", "1e-4").replace("1e-6", "1e-2")
            return remedy
    if "softmax" in name and birth.is_nan and _has_masked_row(birth):
        return (
            "every score in a row is -inf, as when a sequence is all padding. Leave one position "
            "unmasked, or mask with torch.finfo(dtype).min"
        )
    if (
        name.startswith("nll_loss")
        and birth.is_nan
        and bool((birth.args[1] == birth.args[4]).all())
    ):
        return f"every label is the ignored {birth.args[4]}, so the mean is 0 / 0. Skip that batch"
    if name == "div" and birth.is_nan and birth.output.numel() == 1 and not birth.args[1]:
        return (
            "it divides 0 by 0, as an average does when every label in a batch is ignored or "
            "nothing is selected. Skip that batch, or keep the divisor above 0"
        )
    if name.startswith("ctc_loss"):
        return (
            "an input is too short for its target, which needs a blank between repeated labels. "
            "Check the lengths, or pass zero_infinity=True"
        )
    if name == "mean" and not birth.args[0].numel():
        return "the mean of no elements is NaN. Test for an empty selection first"
    if name.startswith(("var", "std")) and birth.args[0].numel() <= birth.output.numel():
        return "the variance of one element is NaN. Pass correction=0, or drop a last batch of one"
    if is_half and not birth.is_nan and name not in _DIVISIONS:
        return _FLOAT16
    return ""


def _is_at_an_edge(birth: Birth) -> bool:
    """Whether a domain's edge explains it, and not an overflow or an infinite input."""
    if birth.name == "pow" and not birth.node and not birth.is_nan:
        return isinstance(birth.args[1], int | float) and birth.args[1] < 0
    if birth.name in ("norm", "linalg_vector_norm", "cdist") and not birth.node:
        return False
    return birth.name == "mul" or not any(bool(each.isinf().any()) for each in birth.inputs)


def _has_masked_row(birth: Birth) -> bool:
    if "backward" in birth.name:
        return False
    return bool((birth.args[0] == -math.inf).all(birth.args[1]).any())


def has_grown(losses: list[float]) -> bool:
    """Whether the loss has risen in most of many steps, and by orders of magnitude."""
    recent = [abs(each) for each in losses[losses.index(min(losses, key=abs)) :]] if losses else []
    rises = sum(later > earlier for earlier, later in itertools.pairwise(recent))
    return rises >= 4 and rises >= 0.7 * (len(recent) - 1) and recent[-1] > 1000 * recent[0]
