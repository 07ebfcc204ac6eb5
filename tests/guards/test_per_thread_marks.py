"""The per-thread stream's handle means another stream in each context, and on each thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import gpumagic as gm
from gpumagic.backends.cuda.backend import backend
from sample_kernels import run, spin

pytestmark = pytest.mark.gpus(2)


@pytest.fixture
def busy(cp, machine):
    """The counter of this thread's stream on GPU 1, which has an hour's work."""
    cp.cuda.Device(1).use()
    with cp.cuda.Stream.ptds:
        run(spin(3_600_000))
    return backend.open_counter(gm.stream(cp.cuda.Stream.ptds, 1))


def test_a_mark_goes_to_its_own_gpu(cp, busy):
    cp.cuda.Device(0).use()
    assert busy.write(1)
    cp.cuda.Device(0).synchronize()
    assert busy.read() == 0


def test_no_other_thread_can_mark_it(busy):
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(busy.write, 1).result()
