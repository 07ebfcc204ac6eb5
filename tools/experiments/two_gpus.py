"""What one GPU's context, or its fault, does to another."""

import importlib
from collections.abc import Iterator

from . import driver, settings
from .driver import FAULTS, Gpu, Mark, attempt
from .markdown import heading, row, yes_or_no
from .processes import Experiment, SkipError, fresh, require
from .settings import some


def mark_trial() -> Iterator[str]:
    second = Gpu(1)
    stream, mark = driver.new_stream(), Mark()
    Gpu(0)
    yield f"queueing: {mark.queue(stream)}"
    second.use()
    driver.call("cuCtxSynchronize")
    yield f"arrived: {yes_or_no(mark.arrived)}"


def fault_trial() -> Iterator[str]:
    first = Gpu(0)
    stream, mark = driver.new_stream(), Mark()
    noop = first.warm("noop", stream)
    driver.launch(Gpu(1).kernel(FAULTS["bad store"]), driver.new_stream())
    yield f"GPU 1's synchronize: {attempt('cuCtxSynchronize')}"
    yield f"switching to GPU 0: {attempt('cuCtxSetCurrent', first.context)}"
    yield f"a launch: {attempt('cuLaunchKernel', noop, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)}"
    yield f"a mark: {mark.queue(stream)}"
    yield f"a synchronize: {attempt('cuCtxSynchronize')}"
    yield f"the mark arrived: {yes_or_no(mark.arrived)}"


def _current() -> str:
    if not int(driver.call("cuCtxGetCurrent")):
        return "none"
    return f"GPU {int(driver.call('cuCtxGetDevice'))}"


def jax_trial(index: int) -> Iterator[str]:
    require("jax")
    jax = importlib.import_module("jax")
    Gpu(index)
    if jax.default_backend() == "cpu":
        raise SkipError("JAX finds no GPU")
    yield f"current once it has started: {_current()}"
    with jax.default_device(jax.devices()[1 - index]):
        (jax.numpy.ones(4) + 1).block_until_ready()
    yield f"after its work on GPU {1 - index}: {_current()}"


def all_reduce_trial() -> Iterator[str]:
    require("cupy")
    import numpy

    import gpumagic

    if not importlib.import_module("cupy.cuda.nccl").available:
        raise SkipError("CuPy finds no NCCL")
    cupy = importlib.import_module("cupy")
    inputs = [numpy.array(each, numpy.float32) for each in ([1, 2], [10, 20])]
    arrays = []
    with gpumagic.device([0, 1], stream="s"):
        for index, values in enumerate(inputs):
            with gpumagic.DeviceGuard(index):
                arrays.append(cupy.asarray(values))
        sums = gpumagic.collectives.all_reduce(arrays)
    for total in sums:
        yield f"GPU {total.device.id} has {total.get().tolist()}"
        numpy.testing.assert_array_equal(total.get(), sum(inputs))


def together() -> Iterator[str]:
    """What happens with two GPUs?"""
    if len(settings.current().machine.cards) < 2:
        raise SkipError("there is no second GPU")
    require("cuda.bindings")
    trials: dict[str, tuple[Experiment, tuple[object, ...]]] = {
        "A mark on GPU 1 while GPU 0 is current": (mark_trial, ()),
        "GPU 0 after a fault on GPU 1": (fault_trial, ()),
        "JAX starts while GPU 0 is current": (jax_trial, (0,)),
        "JAX starts while GPU 1 is current": (jax_trial, (1,)),
        "An all-reduce of [1, 2] and [10, 20]": (all_reduce_trial, ()),
    }
    yield heading("Trial", "Observed")
    for title, (trial, args) in some(trials.items()):
        outcome = fresh(trial, *args)
        yield outcome.judge(row(title, "; ".join(filter(None, [*outcome.values, outcome.problem]))))
