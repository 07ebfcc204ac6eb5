"""What marks and guards add to the time of launches and of training."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from time import perf_counter

from . import driver, settings
from .driver import LEGACY, Gpu, Mark
from .markdown import Failure, heading, milliseconds, row
from .processes import describe, fresh, require
from .settings import some
from .variants import NAN, PLAIN, TIMED_VARIANTS, Shell

MODELS = {"GPT-2-like": "gpt", "ResNet-like": "resnet"}
STEPS = 8
WAITS = "waits"
SETUP = """\
import torch
from experiments import models
net, inputs, labels = (each.cuda() for each in models.{}())
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)
"""
# A loss that lived on would tie the next cell's backward pass to this cell's stream.
TRAINING = f"""\
for step in range({STEPS}):
    loss = torch.nn.functional.cross_entropy(net(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
del loss
torch.cuda.synchronize()
"""


def _rounds() -> range:
    """Round 0 warms up, and is not counted."""
    return range(2 if settings.current().quick else 6)


def launches_trial(launches: int) -> Iterator[tuple[str, float, float]]:
    gpu, named, proxy = Gpu(), driver.new_stream(), driver.new_stream()
    noop, address = gpu.warm("noop", named), Mark().address
    launch, write = driver.api().cuLaunchKernel, driver.api().cuStreamWriteValue32
    cases = {
        "a named stream, no marks": (named, None),
        "a named stream, marks on it": (named, named),
        "the default stream, no marks": (LEGACY, None),
        "the default stream, marks on the proxy stream": (LEGACY, proxy),
    }
    queued, finished = defaultdict(list), defaultdict(list)
    for _ in _rounds():
        for name, (working, marked) in cases.items():
            start = perf_counter()
            for number in range(launches):
                if launch(noop, 1, 1, 1, 1, 1, 1, 0, working, 0, 0)[0] or (
                    marked is not None and write(marked, address, number, 0)[0]
                ):
                    raise driver.DriverError(f"a launch or a mark was refused on {name}")
            queued[name].append(perf_counter() - start)
            driver.call("cuCtxSynchronize")
            finished[name].append(perf_counter() - start)
    for name in cases:
        yield name, median(queued[name][1:]), median(finished[name][1:])


def of_marks() -> Iterator[str]:
    """What does a mark cost?

    Launches of an empty kernel through cuda-bindings, with or without a mark after each. The times
    are for one launch, and are medians of interleaved rounds.
    """
    require("cuda.bindings")
    launches = 100 if settings.current().quick else 10_000
    outcome = fresh(launches_trial, launches)
    yield heading(f"{launches:,} launches on", "To queue", "To finish")
    for name, *times in outcome.values:
        yield row(name, *(f"{seconds / launches * 1e6:.2f} µs" for seconds in times))
    if outcome.problem:
        yield outcome.judge(f"\nThe trial {outcome.problem}")


def training_trial(model: str, variants: list[str]) -> Iterator[tuple[str, float | str]]:
    """Yields a step's seconds in each round, or why a variant failed, and then --nan's waits."""
    from gpumagic.nan import probes

    shell = Shell(PLAIN)
    shell.run(SETUP.format(model))
    shell.run(TRAINING)
    working = list(variants)
    for number in _rounds():
        for variant in list(working):
            shell.become(variant)
            # The first cell after loading pays for setting up.
            shell.attempt(shell.with_header("pass"))
            start = perf_counter()
            error = shell.attempt(shell.with_header(TRAINING))
            seconds = perf_counter() - start
            if error is not None:
                working.remove(variant)
                yield variant, f"failed: {describe(error)}"
            elif number:
                yield variant, seconds / STEPS
    if NAN in working:
        yield WAITS, probes.waits / (STEPS * len(_rounds()))


def of_training() -> Iterator[str]:
    """What does each way of running a cell add to a training step?

    The times are medians. The variants take turns in one process, but for CUDA_LAUNCH_BLOCKING,
    which the driver reads only once.
    """
    require("torch", "IPython")
    processes = defaultdict(list)
    for variant in some(TIMED_VARIANTS):
        processes[tuple(TIMED_VARIANTS[variant].env.items())].append(variant)
    yield heading("Model", "Variant", "One step", "Against plain")
    for title, model in MODELS.items():
        plain = None
        for env, variants in processes.items():
            outcome = fresh(training_trial, model, variants, seconds=50, env=dict(env))
            for variant in variants:
                results = [result for name, result in outcome.values if name == variant]
                if not results:
                    yield outcome.judge(row(title, variant, outcome.problem))
                elif isinstance(results[-1], str):
                    yield Failure(row(title, variant, results[-1]))
                else:
                    seconds = median(results)
                    plain = seconds if variant == PLAIN else plain
                    ratio = f"{seconds / plain:.3f}x" if plain else "n/a"
                    note = f" (then the trial {outcome.problem})" if outcome.problem else ""
                    yield outcome.judge(row(title, variant, milliseconds(seconds), ratio + note))
            for waits in (result for name, result in outcome.values if name == WAITS):
                yield row(title, NAN, f"{waits:.0f} waits", "")
