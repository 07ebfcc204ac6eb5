"""A broken rule of PyTorch's in words: the value, its place, and the likely fix."""

import math
import re
from typing import Any

from ..hook_points import BadValue
from .index_rules import Range
from .tensors import Violation

TRAINER_GATHERS = (
    "transformers' Trainer gathers every batch's result on the GPU. Give it "
    "TrainingArguments(eval_accumulation_steps=1), or preprocess_logits_for_metrics"
)
# The names that models give their tables.
_POSITIONS = re.compile(r"(?i)wpe|(?<![a-z])pos(ition(al|s)?|emb\w*)?(?![a-z])")
_TOKENS = re.compile(r"(?i)(?<![a-z])(wte|tok(?!en_type)|word|vocab)|^shared$")
# By kind: the headline, what the tensor is called, and the fix where no special case applies.
_WORDS = {
    "row": (
        "index {value} is outside the {size} rows of {table}",
        "indices",
        "valid indices are {low} to {high}",
    ),
    "label": (
        "label {value} is outside the {size} classes of the scores{inside}",
        "labels",
        "valid labels are 0 to {high}",
    ),
    "class": (
        "class {value} is outside the {size} classes of a one-hot encoding{inside}",
        "classes",
        "valid classes are 0 to {high}. Raise num_classes, or leave it out",
    ),
    "index": (
        "index {value} is outside {dimension}, of size {size}, in {operation}{inside}",
        "indices",
        "valid indices are {low} to {high}",
    ),
    "offset": (
        "offset {value} is outside the {high} indices of the bags{inside}",
        "offsets after the first",
        "each offset is where a bag starts, from 0 to {high}",
    ),
    "bag": (
        "a bag has the length {value}{inside}",
        "bags after the first",
        "offsets must not fall. They are the bags' starts, and not their lengths",
    ),
    "input": (
        "input {value} of binary_cross_entropy is no probability{inside}",
        "inputs",
        "valid inputs are 0 to 1. Give logits to BCEWithLogitsLoss, or apply a sigmoid first",
    ),
    "target": (
        "target {value} of binary_cross_entropy is no probability{inside}",
        "targets",
        "valid targets are 0 to 1. Scale them, as from 255 or from -1",
    ),
    "weight": (
        "probability {value} cannot be sampled from{inside}",
        "probabilities",
        "probabilities must be finite, and 0 or more. Apply a softmax to logits first",
    ),
    "weights": (
        "a row of probabilities is all zero{inside}",
        "rows",
        "each row needs a probability above 0. A mask or a filter may have removed them all",
    ),
    "probability": (
        "probability {value} is outside 0 to 1{inside}",
        "probabilities",
        "valid probabilities are 0 to 1. Apply a sigmoid to logits first",
    ),
    "rate": ("rate {value} is not 0 or more{inside}", "rates", "a Poisson rate is 0 or more"),
    "count": ("count {value} is negative{inside}", "repeats", "a count of repeats is 0 or more"),
    "total": (
        "the repeats add up to {value}, but output_size is {high}{inside}",
        "",
        "give their sum as output_size, or leave it out",
    ),
    "mask": (
        "the mask selects {value} elements, but the source has only {high}{inside}",
        "",
        "masked_scatter needs a value for each True. Was the mask broadcast?",
    ),
}


def described(found: Violation, operation: str, running: list[Any], table: int) -> BadValue:
    """Puts a violation into words. `running` are its modules, and `table` is a weight's id."""
    each, bad = found.range, found.bad
    first = int(bad.flatten().byte().argmax())
    position = tuple(int(n) for n in _unravelled(first, bad.shape))
    value = found.values[position].item()
    path = path_of(running)
    owns = bool(running) and id(dict(running[0]._parameters.items()).get("weight")) == table
    inside = f", in {path}" if path else ""
    headline, noun, fix = _WORDS[each.kind]
    words = {
        "value": f"{value:.6g}" if isinstance(value, float) else value,
        "low": each.low,
        "high": each.high,
        "size": f"{each.high + 1:,}",
        "dimension": "the tensor" if each.dim is None else f"dimension {each.dim}",
        "operation": operation,
        "table": path if owns else f"the table{inside}",
        "inside": inside,
    }
    messages, batch = [headline.format_map(words)], each.tensor
    if noun and position:
        shape = tuple((bad if each.derive else each.tensor).shape)
        count = int(bad.sum()) * (math.prod(shape) // bad.numel())
        base = each.tensor._base
        if each.kind == "label" and shape[1:2] == (1,) and base is not None and base.dim() != 3:
            # PyTorch has viewed the labels as images of one row.
            same = (len(base), base.numel()) == (shape[0], bad.numel()) and base.is_contiguous()
            shape, batch = (tuple(base.shape), base) if same else (shape, batch)
            position = tuple(_unravelled(first, shape)) if same else position
        place = position[0] if len(position) == 1 else position
        messages.append(
            f"at position {place} of the {noun}, whose shape is {shape}; "
            f"{count:,} {'value is' if count == 1 else 'values are'} out of range"
        )
    name = path.partition(" ")[0].rpartition(".")[2] if owns else ""
    special = _special_fix(each, found.values, value, name)
    if each.kind == "label" and value > 0 and not special:
        special = _too_few_classes(int(each.high) + 1, int(found.values.max()), running)
    return BadValue(
        messages, special or fix.format_map(words), lambda: _as_numpy(batch), math.isnan(value)
    )


def _too_few_classes(classes: int, highest: int, running: list[Any]) -> str:
    """Returns the fix for a label that is too high. `running` are the modules around the loss."""
    built = f"the model was built with {classes:,} classes"
    fix = f"Give its last layer {highest + 1:,} outputs or more"
    for name in ("num_labels", "num_classes"):
        if any(type(n := vars(each).get(name)) is int and n == classes for each in running):
            built, fix = (
                f"{built} ({name}={classes})",
                f"Build it with {name}={highest + 1} or more",
            )
    return f"{built}, so valid labels are 0 to {classes - 1}. {fix}, or correct the labels"


def _as_numpy(tensor: Any) -> Any:
    tensor = tensor.detach().cpu().contiguous()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy().copy()


def _unravelled(number: int, shape: Any) -> list[int]:
    return [number // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def _special_fix(each: Range, values: Any, value: float, table: str) -> str | None:
    if math.isnan(value):
        return "it is NaN, so an earlier step has diverged or divided by zero. Look there first"
    valid = f"valid {_WORDS[each.kind][1]} are {each.low} to {each.high}"
    if each.kind in ("label", "class"):
        labelled = values if each.ignore is None else values[values != each.ignore]
        if labelled.min() == 1 and labelled.max() == each.high + 1:
            return (
                f"{valid}. These seem to start at 1: if all your labels do, subtract 1. If not, "
                f"the model was built with only {each.high + 1:,} classes"
            )
        if (value == 255 or value < 0) and each.kind == "label" and each.ignore is not None:
            what = "an unlabelled pixel" if value == 255 else "padding"
            return f"{valid}. If {value} stands for {what}, pass ignore_index={value}"
        if each.kind == "label" and values.dim() > 1 and value > 0:
            return (
                f"{valid}. The scores' classes must be in dimension 1: transpose them if they come "
                f"last. If not, the model was built with only {each.high + 1:,} classes"
            )
    if each.kind in ("row", "class") and value < 0:
        return f"{valid}. If {value} marks padding or an ignored label, replace it first"
    if each.kind != "row":
        return None
    # Padding may interrupt the count.
    counts_up = values.dim() and values.shape[-1] > 1 and (values.diff() == 1).double().mean() > 0.5
    excess = int(values.max()) - each.high
    too_long = f"the sequence is longer than the position table: cut it by {excess:,}"
    if counts_up and _POSITIONS.search(table):
        return f"{valid}. These count positions, so {too_long}"
    if counts_up and not (_TOKENS.search(table) or values.min()):
        return f"{valid}. If these count positions, {too_long}"
    if _TOKENS.search(table):
        return f"{valid}. If the tokenizer has grown, or is another model's, resize the embedding"
    if values.min() == 1 and values.max() == each.high + 1:
        return f"{valid}. These seem to start at 1: if all your ids do, subtract 1"
    return None


def path_of(running: list[Any]) -> str:
    """Returns the innermost running module's path, such as `Net.tok (Embedding)`."""
    for root in reversed(running):
        for name, module in root.named_modules():
            if module is running[0]:
                own = type(module).__name__
                return f"{type(root).__name__}.{name} ({own})" if name else own
    return ""
