"""A training step on the CPU under --nan, against PyTorch's detect_anomaly."""

import contextlib
import functools
import itertools
import os
import statistics
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from comparison import Comparison
from harness import NotMeasuredError, in_child, timed

import gpumagic
from gpumagic.nan import probes

MODELS = ("an MLP", "a CNN", "a transformer")
STEPS, ROUNDS = 5, 11


def _network(name: str) -> tuple[Any, Any]:
    """Returns a network with ten classes, and a batch of inputs."""
    import torch
    from torch import nn

    if name == "an MLP":
        layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
        return nn.Sequential(*layers), torch.randn(32, 64)
    if name == "a CNN":
        layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)]
        layers += [nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 12 * 12, 10)]
        return nn.Sequential(*layers), torch.randn(32, 3, 16, 16)
    layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 64, 10)), torch.randn(32, 16, 64)


def time_steps(name: str) -> tuple[dict[str, list[float]], float]:
    """Returns a step's seconds in each round, for each way to run it, and its waits under --nan."""
    import torch

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net, inputs = _network(name)
    labels = torch.randint(10, (len(inputs),))
    # foreach is the default on a GPU.
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, foreach=True)

    def train() -> None:
        for _ in range(STEPS):
            loss = torch.nn.functional.cross_entropy(net(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    blocks = {
        "plain": contextlib.nullcontext,
        "detect_anomaly": torch.autograd.detect_anomaly,
        "--nan": functools.partial(gpumagic.device, "cpu", nan=True),
    }
    seconds: dict[str, list[float]] = {way: [] for way in blocks}
    for _ in range(ROUNDS + 1):
        waits_before = probes.waits
        for way, block in blocks.items():
            with block():
                seconds[way].append(timed(train) / STEPS)
    return {way: each[1:] for way, each in seconds.items()}, (probes.waits - waits_before) / STEPS


def _in_a_notebook(name: str) -> Any:
    from notebook import Notebook

    with Notebook(dict(os.environ, PYTHONPATH=str(Path(__file__).parent))) as notebook:
        notebook.run("import bench_nan")
        return notebook.eval(f"bench_nan.time_steps({name!r})")


def measure() -> Iterator[Comparison]:
    if not find_spec("torch"):
        raise NotMeasuredError("PyTorch is not installed")
    # detect_anomaly formats the stack for each operation, and a notebook's stack is deeper.
    places = {"a notebook": _in_a_notebook, "a script": functools.partial(in_child, time_steps)}
    for place, name in itertools.product(places, MODELS):
        seconds, waits = places[place](name)
        slowdown = statistics.median(seconds["--nan"]) / statistics.median(seconds["plain"])
        yield Comparison(
            f"{name} in {place}",
            seconds["--nan"],
            "detect_anomaly",
            seconds["detect_anomaly"],
            goal="under 1x",
            note=f"{slowdown:.1f}x a plain step, with {waits:.0f} waits",
        )
