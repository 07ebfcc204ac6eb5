"""The name that a user wrote, out of a mangled one."""

import re


def demangled(name: str) -> str:
    """Returns the innermost name, without scopes and types: `tile` for `_ZZ1kIfEvPT_E4tile`."""
    if name.startswith("_ZZ"):  # a function's own variable comes last, perhaps with a number
        for found in reversed(list(re.finditer(r"E(\d+)", name))):
            own, rest = name[found.end() :][: int(found[1])], name[found.end() + int(found[1]) :]
            if own and re.fullmatch(r"(_+\d+_?)?(\$\S*)?", rest):
                return own
        return name
    start = re.match(r"_ZN?K?L?", name)
    at, last = (start.end() if start else len(name)), name
    while length := re.match(r"\d+", name[at:]):
        at += length.end() + int(length[0])
        last = name[at - int(length[0]) : at]
        if not name.startswith("_ZN"):
            break
    return last
