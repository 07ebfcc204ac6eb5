"""The parser of the text after `%%device`."""

import contextlib
import difflib
import functools
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.errors import UsageError
from ..core.notices import say_once
from ..libraries import recognise
from ..runtime.request import Request, Variable

# Each flag, with an example of its value if it takes one.
FLAGS: dict[str, str | None] = {
    "--stream": "s",
    "--priority": "high",
    "--async": None,
    "--after": "s",
    "--time": None,
    "--check": None,
    "--races": None,
    "--nan": None,
    "--trace": None,
    "--step": None,
    "--isolate": None,
}
_CLASHES = {
    ("--async", "--isolate"): "an isolated cell's results come back only when its work has ended",
    ("--trace", "--step"): "--step does all that --trace does, and waits too",
    ("--async", "--step"): "one never waits, and the other always does",
}

_NAME = re.compile(r"\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")
_PLAIN = re.compile(r"[^'\"\\]*")
_OBJECT = re.compile(r"\0(\d+)\0")
_LONGEST = 2000


def parse(
    text: str, variables: Mapping[str, Any], scope: Mapping[str, Any] | None = None
) -> Request:
    """Parses a header. `variables` is the user's namespace, and `scope` a caller's locals."""
    if len(text) > _LONGEST or "\0" in text:
        raise UsageError("That is no header. Write one like: %%device 0 --stream s")
    objects: list[Variable] = []
    devices, flags = _read(_expand(text, variables, scope, objects))
    streams = [_stream(item, variables) for item in _items(flags.get("--stream"), objects)]
    after = None
    if "--after" in flags:
        if "--async" not in flags:
            raise UsageError("--after needs --async: any other cell waits for all earlier ones.")
        listed = [] if flags["--after"].lower() == "none" else _items(flags["--after"], objects)
        after = [_stream(item, variables) for item in listed]
    return Request(
        devices=[i.value if isinstance(i, Variable) else i for i in _items(devices, objects)],
        streams=streams,
        priority=flags["--priority"].lower() if "--priority" in flags else None,
        trace="--trace" in flags,
        step="--step" in flags,
        asynchronous="--async" in flags,
        after=after,
        check="--check" in flags,
        races="--races" in flags,
        nan="--nan" in flags,
        time="--time" in flags,
        isolate="--isolate" in flags,
    )


@functools.lru_cache(maxsize=64)  # a notebook has few headers, and runs them again and again
def _read(text: str) -> tuple[str | None, dict[str, str]]:
    try:
        words = text.split() if _PLAIN.fullmatch(text) else shlex.split(text)
    except ValueError:
        raise UsageError(f"A quote is not closed in: {_OBJECT.sub('...', text).strip()}") from None
    devices, flags = _sort(_join_lists(words))
    for pair, problem in _CLASHES.items():
        if all(flag in flags for flag in pair):
            raise UsageError(f"Choose {' or '.join(pair)}: {problem}.")
    return devices, flags


def _expand(
    text: str, variables: Any, scope: Mapping[str, Any] | None, objects: list[Variable]
) -> str:
    """Drops the comment, and expands `$name` and `{expr}`. An object leaves a placeholder."""
    if "#" not in text and "$" not in text and "{" not in text:
        return text
    pieces, quote, at = [], "", 0
    while at < len(text):
        sign, end, source = text[at], at + 1, None
        if sign == "#" and not quote:
            break
        if sign in "'\"" and quote in ("", sign):
            quote = "" if quote else sign
        elif quote != "'" and (name := _NAME.match(text, at)):
            source, end = name[1], name.end()
        elif sign == "{" or text.startswith("${", at):
            end = _closing_brace(text, at)
            source = text[text.index("{", at) + 1 : end - 1].strip()
        if source is None:
            pieces.append(sign)
        else:
            with _expanding(text[at:end]):
                pieces.append(_spelt(eval(source, variables, scope), source, objects))
        at = end
    return "".join(pieces)


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for at in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        if text[at] == "}" and depth == 0:
            return at + 1
    raise UsageError(f"A brace is not closed in: {text[start:].strip()}")


@contextlib.contextmanager
def _expanding(written: str) -> Iterator[None]:
    """Turns an error in the block into a UsageError, which says what could not be expanded."""
    # Evaluating a value, and spelling it, both run the user's code.
    try:
        yield
    except UsageError:
        raise
    except NameError as error:
        raise UsageError(
            f"{written} cannot be expanded: {error}. Set it in an earlier cell, or write the value."
        ) from None
    except Exception as error:
        raise UsageError(f"{written} cannot be expanded: {type(error).__name__}: {error}") from None


def _spelt(value: Any, source: str, objects: list[Variable]) -> str:
    if isinstance(value, list | tuple | range):
        if not 0 < len(value) <= _LONGEST:
            raise UsageError(f"{source} has {len(value)} items. Give one for each device.")
        return ",".join(_spelt(item, f"{source}[{i}]", objects) for i, item in enumerate(value))
    if isinstance(value, str) and value.strip() and "\0" not in value:
        return value
    if isinstance(value, int) or (
        type(value).__module__ == "numpy" and hasattr(value, "bit_count")
    ):
        return str(value)
    objects.append(Variable(source, value))
    return f"\0{len(objects) - 1}\0"


def _join_lists(words: list[str]) -> list[str]:
    """Joins the words of a list that has spaces at its commas, so that `0, 1` is one word."""
    joined: list[str] = []
    for word in words:
        listed = joined and (joined[-1].endswith(",") or word.startswith(","))
        if listed and not word.startswith("-"):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _sort(words: list[str]) -> tuple[str | None, dict[str, str]]:
    devices: str | None = None
    flags: dict[str, str] = {}
    rest = words[::-1]
    while rest:
        word = rest.pop()
        if not word.startswith(("-", "\N{EN DASH}", "\N{EM DASH}")) or word[1:].isdigit():
            if devices is not None:
                raise UsageError(_stray(devices, word))
            devices = word
            continue
        flag, equals, value = word.partition("=")
        if flag not in FLAGS:
            raise UsageError(_unknown(flag))
        if flag in flags:
            raise UsageError(f"{flag} is given twice. Give it once, with commas between values.")
        if FLAGS[flag] is None:
            if equals:
                raise UsageError(f"{flag} takes no value. Write just {flag}.")
        elif not equals and rest and not rest[-1].startswith("-"):
            value = rest.pop()
        if FLAGS[flag] is not None and not value.strip():
            raise UsageError(f"{flag} needs a value, as in {flag} {FLAGS[flag]}")
        flags[flag] = value
    return devices, flags


def _stray(devices: str, word: str) -> str:
    devices, word = (_OBJECT.sub("...", text) for text in (devices, word))
    if word[:1].isdigit():
        both = f"{devices}:{word}" if devices.isalpha() else f"{devices},{word}"
        return f"Unexpected {word!r} after the device. Did you mean {both}?"
    name = word.partition("=")[0]
    if f"--{name}" in FLAGS:
        return f"Unexpected {word!r}. Write the flag with its dashes: --{name}"
    return f"Unexpected {word!r} after the device. For a stream, write --stream {word}"


def _unknown(flag: str) -> str:
    bare = flag.lstrip("-\N{EN DASH}\N{EM DASH}").lower()
    close = [known for known in FLAGS if bare and known[2:].startswith(bare)]
    close = close or difflib.get_close_matches(f"--{bare}", FLAGS, n=1)
    if close:
        return f"There is no flag {flag}. Did you mean {' or '.join(close)}?"
    return f"There is no flag {flag}. The flags are {', '.join(FLAGS)}."


def _items(word: str | None, objects: list[Variable]) -> list[str | Variable]:
    items: list[str | Variable] = []
    for item in [] if word is None else word.split(","):
        if whole := _OBJECT.fullmatch(item.strip()):
            items.append(objects[int(whole[1])])
        elif _OBJECT.search(item):
            with _expanding(_OBJECT.sub(lambda m: f"{{{objects[int(m[1])].name}}}", item)):
                items.append(_OBJECT.sub(lambda m: str(objects[int(m[1])].value), item).strip())
        elif item.strip():
            items.append(item.strip())
        else:
            raise UsageError("A list has an empty item. Write it like 0,1 or a,b.")
    return items


def _stream(item: str | Variable, variables: Mapping[str, Any]) -> str | Variable:
    if isinstance(item, Variable) or not recognise.is_stream(value := variables.get(item)):
        return item
    say_once(("stream variable", item), f"{item} is the stream in the variable of that name.")
    return Variable(item, value)
