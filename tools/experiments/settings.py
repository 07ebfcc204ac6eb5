"""What every process of one run knows: the machine, its folders and how much to try."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
_VARIABLE = "GPUMAGIC_HARDWARE_RUN"
# Two would change what is observed. With the third, every trial would compile the wheels' modules.
_DROPPED = ("CUDA_LAUNCH_BLOCKING", "GPUMAGIC_FALLBACK", "PYTHONDONTWRITEBYTECODE")


class Machine(NamedTuple):
    """The visible GPUs and their driver. `exclusive` GPUs take one process at a time."""

    cards: list[str]
    capability: str
    driver: str
    cuda: str
    exclusive: bool
    testbed: bool


class Settings(NamedTuple):
    """One run. `scratch` is a folder that ends with it."""

    machine: Machine
    scratch: Path
    quick: bool

    @property
    def samples(self) -> Path:
        return self.scratch / "samples"

    @property
    def packages(self) -> Path:
        """The folder with the packages that came from wheels."""
        return self.scratch / "packages"

    def environment(self) -> dict[str, str]:
        """The environment of a part. It finds this checkout's gpumagic, installed or not."""
        env = {name: value for name, value in os.environ.items() if name not in _DROPPED}
        return env | {
            _VARIABLE: json.dumps([self.machine, str(self.scratch), self.quick]),
            "PYTHONPATH": f"{python_path()}{os.pathsep}{self.packages}",
            "PYTHONUNBUFFERED": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }


def python_path() -> str:
    """Absolute, since children start in other folders."""
    folders = [str(ROOT), str(ROOT / "tools"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.pathsep.join(os.path.abspath(each) for each in folders if each)


def inside_a_part() -> bool:
    return _VARIABLE in os.environ


def current() -> Settings:
    """The run that this part or trial belongs to."""
    machine, scratch, quick = json.loads(os.environ[_VARIABLE])
    return Settings(Machine(*machine), Path(scratch), quick)


def some(cases: Iterable[T]) -> list[T]:
    """All the cases, or under --quick the first two."""
    return list(cases)[: 2 if current().quick else None]


def sample(name: str) -> Path:
    """Where to save a sample: in a folder named after the card and the driver."""
    machine = current().machine
    origin = re.sub(r"[^\w.]+", "-", f"{machine.cards[0]} driver {machine.driver}")
    folder = current().samples / origin
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def save(name: str, text: str) -> str:
    """Saves a sample, and returns a link to it."""
    sample(name).write_text(text, encoding="utf-8")
    return link(sample(name))


def link(path: Path) -> str:
    """Returns a link that works once the archive is unpacked beside the report."""
    return f"[{path.name}]({path.relative_to(current().scratch)})"
