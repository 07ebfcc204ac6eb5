"""Notes for PyTorch's error about tensors on different devices."""

import linecache
import re
import traceback
from types import FrameType
from typing import Any

from ..libraries import recognise
from ..libraries.library import lineage
from ..libraries.torch import explaining, placement
from ..marks import sources, stacks
from ..memory.walk import Search
from ..session import session

_MOST_OBJECTS = 20_000
_REPLICA_HELP = (
    "help: DataParallel needs the whole model on its first GPU. transformers' Trainer wraps a "
    "model in it when it sees several GPUs, unless the model has a device map"
)
_SPLIT_HELP = (
    "help: where the model passes from one GPU to the next, move the tensor along with .to(), or "
    "else put the whole model on one GPU"
)


def notes(error: BaseException) -> list[str]:
    """Returns where the failing lines' variables are, and the fix."""
    lines = []
    summaries = traceback.extract_tb(error.__traceback__)
    for (frame, line), summary in zip(
        traceback.walk_tb(error.__traceback__), summaries, strict=False
    ):
        source = linecache.getlines(summary.filename)[line - 1 : summary.end_lineno or line]
        read = "".join(each.partition("#")[0] + " " for each in source)
        lines.append((frame, line, re.sub(r"^[\w\s,]+=(?!=)", "", read)))  # not what it assigns
    met = next(filter(None, (_tensors_that_met(*each) for each in reversed(lines))), None)
    selves: list[Any] = list(filter(_is_model, (frame.f_locals.get("self") for frame, *_ in lines)))
    models = [each for each in {id(m): m for m in selves}.values() if not _replicates(each)]
    if met and (path := explaining.path_of(models[::-1])) and "." in path:
        met += f", inside {path}"
    wrapped = [each.module for each in selves if _replicates(each)]
    if wrapped and "must have its parameters" in str(error):
        return [*filter(None, [_split_model(wrapped)]), _REPLICA_HELP]
    if split := _split_model(models):
        return [*filter(None, [met]), split, _SPLIT_HELP]
    found, strays = [], []
    for frame, line, text in lines:
        if stacks.is_installed(frame.f_code.co_filename):
            continue
        values = _variables(frame, text, dotted=False)
        places = {name: each for name, value in values.items() if (each := _devices(value))}
        if note := _note(frame, line, places):
            found.append(note)
            strays += [
                placement.path_to_cpu(name, values[name], _devices)
                for name, each in places.items()
                if len(each) > 1
            ]
    fix = placement.help_with(next(filter(None, strays), None))
    return [*dict.fromkeys(filter(None, [*found[:1], met or "".join(found[-1:])])), fix]


def _note(frame: FrameType, line: int, places: dict[str, list[str]]) -> str | None:
    if len({device for devices in places.values() for device in devices}) < 2:
        return None
    said = [f"{name} on {' and '.join(each)}" for name, each in places.items()]
    said[0] = said[0].replace(" on ", " is on ", 1)
    where = sources.describe(sources.locate(frame.f_code, line)).partition(": ")[0]
    return f"note: {', '.join(said)} ({where})"


def _tensors_that_met(frame: FrameType, line: int, text: str) -> str | None:
    values = _variables(frame, text, dotted=True).items()
    tensors = {n: placement.devices([v]) for n, v in values if placement.is_tensor(v)}
    return _note(frame, line, {name: each for name, each in tensors.items() if each})


def _is_model(value: object) -> bool:
    return recognise.kind_of_holder(value) == "model"


def _replicates(model: object) -> bool:
    return "torch.DataParallel" in lineage(model)


def _split_model(models: list[Any]) -> str | None:
    for model in models:
        if len(gpus := [each for each in _devices(model) if each != "cpu"]) > 1:
            return f"note: the model, a {type(model).__name__}, is split over {' and '.join(gpus)}"
    return None


def _variables(frame: FrameType, text: str, dotted: bool) -> dict[str, Any]:
    """Returns the values that a line names. `dotted` also follows attributes, to a tensor."""
    known, found = {**frame.f_globals, **frame.f_locals}, {}
    for path in re.findall(r"(?<![\w.])[^\W\d][\w.]*", text):
        name, *attributes = path.split(".")
        value = known.get(name)
        for attribute in attributes if dotted else ():
            if not placement.is_tensor(value):
                name, value = f"{name}.{attribute}", placement.fields(value).get(attribute)
        found[name] = value
    return found


def _devices(value: object) -> list[str]:
    search = Search(session.namespace, _MOST_OBJECTS)
    return placement.devices(each for _, each in search.find([("", value)], placement.is_tensor))
