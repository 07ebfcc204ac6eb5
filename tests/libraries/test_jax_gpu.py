"""JAX on real GPUs. XLA does not run on the simulator."""

import jax
import jax.numpy as jnp
import pytest

import gpumagic as gm
from gpumagic.backends.cuda import driver, packages

HAS_PLUGIN = any(packages.version(f"jax-cuda{major}-plugin") for major in (12, 13))

pytestmark = [
    pytest.mark.hardware,
    pytest.mark.gpus(1),
    pytest.mark.skipif(not HAS_PLUGIN, reason="needs JAX's CUDA plugin"),
]


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    """Otherwise JAX takes three quarters of each GPU from the tests that run beside it."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def place():
    device = jnp.ones(2).device
    return device.platform, device.local_hardware_id if device.platform == "gpu" else device.id


@pytest.mark.parametrize("started", [True, False])
def test_it_computes_on_the_guards_gpu_and_comes_back(gpu_count, started):
    if started:
        jax.devices()
    last = gpu_count - 1
    with gm.device(last, stream="s"):
        assert place() == ("gpu", last)
        assert float((jnp.arange(4.0) * 2).sum()) == 12
        with pytest.raises(KeyError), gm.device("cpu"):
            assert place() == ("cpu", 0)
            raise KeyError
        assert place() == ("gpu", last)
    assert place() == ("gpu", 0)
    assert jax.config.jax_default_device is None


@pytest.mark.gpus(2)
@pytest.mark.parametrize("index", [0, 1])
def test_its_start_leaves_the_guards_context_current(index):
    with gm.device(index):
        jnp.ones(2).block_until_ready()
        assert int(driver.call("cuCtxGetDevice")) == index
