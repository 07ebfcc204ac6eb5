"""The inputs and the right answers of five typical kernels, which each library has a form of."""

from typing import NamedTuple

import numpy as np

import gpumagic as gm


class Case(NamedTuple):
    grid: tuple
    block: tuple
    n: int
    inputs: list
    answer: np.ndarray


def _cases():
    chance = np.random.default_rng(0)
    a, b = chance.random((2, 20, 20), "f")
    x, rows = chance.random(1000, "f"), chance.random((3, 50), "f")
    x[700] = 1
    sums = np.pad(x, (0, 24)).reshape(4, 256).sum(1)
    curve = np.pad(np.diff(x, 2), 1)
    counts = np.bincount(np.minimum(x * 10, 9).astype("i")).astype("i")
    shares = np.exp(rows) / np.exp(rows).sum(1, keepdims=True)
    return {
        "product": Case((2, 2), (16, 16), 20, [a, b], a @ b),
        "reduction": Case((4,), (256,), 1000, [x], sums),
        "stencil": Case((4,), (256,), 1000, [x], curve),
        "histogram": Case((2,), (64,), 1000, [x], counts),
        "softmax": Case((3,), (32,), 50, [rows], shares),
    }


CASES = _cases()


def prepare(library, name, slip=False):
    """Returns a function that launches the kernel, and returns its result."""
    case = CASES[name]
    launch = library.launcher(name, slip, case.grid, case.block)
    inputs = [library.to_gpu(each) for each in case.inputs]

    def run():
        out = library.to_gpu(np.zeros_like(case.answer))
        launch(*inputs, out, n=case.n)
        return library.to_host(out)

    return run


def assert_silent_when_right_and_caught_with_a_slip(library, name, said, capsys):
    right = prepare(library, name)
    plain = right()
    np.testing.assert_allclose(plain, CASES[name].answer, rtol=1e-4, atol=1e-5)
    gm.watch(check=True)
    assert right().tobytes() == plain.tobytes()
    try:
        prepare(library, name, slip=True)()
    except gm.BoundsError as error:
        assert error.messages[0].startswith(f"kernel {name} {said}"), error
        file, text = f"{library.__name__}.py", error.messages[1].partition(": ")[2]
        line = int(error.messages[1].split("line ")[1].split(":")[0])
        with open(library.__file__) as source:
            assert (
                source.readlines()[line - 1].strip().endswith("!") and file in error.messages[1]
            ), error
        assert text and len(str(error).splitlines()) <= 20
    else:
        raise AssertionError("the slip was not caught")
    assert right().tobytes() == plain.tobytes() and "gpumagic:" not in capsys.readouterr().err
