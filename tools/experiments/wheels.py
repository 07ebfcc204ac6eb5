"""Unpacks the wheels of the packages that this Python lacks, with neither pip nor a network."""

import importlib.metadata
import importlib.util
import platform
import shutil
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple


class Unpacked(NamedTuple):
    """The packages that were taken from wheels, and those whose wheels cannot be used here."""

    taken: list[str]
    unusable: list[str]


def _fits(wheel: Path) -> bool:
    """Returns whether the tags in the wheel's name suit this Python and this processor."""
    pythons, abi, platforms = wheel.stem.split("-")[-3:]
    minor = sys.version_info.minor
    known = {"py3", *(f"cp3{n}" for n in (range(minor + 1) if abi == "abi3" else [minor]))}
    runs_here = platforms == "any" or platforms.endswith(platform.machine())
    return runs_here and not known.isdisjoint(pythons.split("."))


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _would_shadow(archive: zipfile.ZipFile) -> bool:
    """Returns whether one of its modules can be imported already, under any package's name."""
    tops = {name.partition("/")[0].removesuffix(".py") for name in archive.namelist()}
    specs = (importlib.util.find_spec(top) for top in tops if top.isidentifier())
    # A bare folder counts as a package, but yields to any real one.
    return any(spec is not None and spec.origin is not None for spec in specs)


def unpack(wheels: Path, target: Path) -> Unpacked:
    """Fills `target`, which can then go anywhere on the path without hiding what is installed."""
    found = Unpacked([], [])
    target.mkdir(parents=True, exist_ok=True)
    for wheel in sorted(wheels.glob("*-*-*-*-*.whl")):
        package = wheel.name.partition("-")[0]
        if _is_installed(package):
            continue
        if package in found.taken or not _fits(wheel) or not zipfile.is_zipfile(wheel):
            found.unusable.append(wheel.name)
            continue
        with zipfile.ZipFile(wheel) as archive:
            if not _would_shadow(archive):
                archive.extractall(target)
                found.taken.append(package)
    for modules in [*target.glob("*.data/purelib"), *target.glob("*.data/platlib")]:
        shutil.copytree(modules, target, dirs_exist_ok=True)
    return found
