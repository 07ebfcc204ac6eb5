"""What every process of one run knows: the machine, the output folder and how much to try."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
_VARIABLE = "GPUMAGIC_HARDWARE_RUN"
# Either would change what is observed.
_DROPPED = ("CUDA_LAUNCH_BLOCKING", "GPUMAGIC_FALLBACK")


class Machine(NamedTuple):
    """The visible GPUs and their driver. `exclusive` GPUs take one process at a time."""

    cards: list[str]
    capability: str
    driver: str
    cuda: str
    exclusive: bool
    stand_in: bool


class Settings(NamedTuple):
    machine: Machine
    output: Path
    quick: bool

    def environment(self) -> dict[str, str]:
        """The environment of a part. It finds this checkout's gpumagic, installed or not."""
        env = {name: value for name, value in os.environ.items() if name not in _DROPPED}
        return env | {
            _VARIABLE: json.dumps([self.machine, str(self.output), self.quick]),
            "PYTHONPATH": python_path(),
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
    machine, output, quick = json.loads(os.environ[_VARIABLE])
    return Settings(Machine(*machine), Path(output), quick)


def some(cases: Iterable[T]) -> list[T]:
    """All the cases, or under --quick the first two."""
    return list(cases)[: 2 if current().quick else None]


def sample(name: str) -> Path:
    """Where to save a sample: in a folder named after the card and the driver."""
    machine, output, _ = current()
    origin = re.sub(r"[^\w.]+", "-", f"{machine.cards[0]} driver {machine.driver}")
    folder = output / "samples" / origin
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def save(name: str, text: str) -> str:
    """Saves a sample, and returns a link to it."""
    sample(name).write_text(text, encoding="utf-8")
    return link(sample(name))


def link(path: Path) -> str:
    return f"[{path.name}]({path.relative_to(current().output)})"
