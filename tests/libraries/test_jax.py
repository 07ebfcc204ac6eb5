"""JAX on four CPU devices. It is imported once, and starts in each test."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax._src import xla_bridge

import gpumagic as gm
from notebook import extension_loaded
from shells import Shell

FOUR = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}


@pytest.fixture(autouse=True)
def four_devices(monkeypatch):
    for name, value in FOUR.items():
        monkeypatch.setenv(name, value)
    jax.config.update("jax_platforms", "cpu")  # it read that variable when it was imported


def place():
    return jnp.ones(2).device.id


@pytest.mark.parametrize("started", [True, False])
def test_its_default_device_follows_nested_guards_and_comes_back(started):
    if started:
        jax.devices()
    with gm.device("cpu:1"):
        with pytest.raises(KeyError), gm.device("cpu:2"):
            assert place() == 2
            raise KeyError
        assert place() == 1
    assert place() == 0
    assert jax.config.jax_default_device is None


@pytest.mark.parametrize(
    "first", [lambda: jax.device_put(1.0), jax.jit(lambda: 1.0), lambda: jnp.array([1])]
)
def test_the_call_that_starts_it_is_steered_too(first):
    with gm.device("cpu:3"):
        assert first().device.id == 3
    assert first().device.id == 0


def test_a_guard_never_starts_it():
    with gm.device("cpu:1"):
        pass
    assert not xla_bridge.backends_are_initialized()


def test_the_users_own_choice_wins_inside_and_comes_back_outside():
    devices = jax.devices()
    with jax.default_device(devices[3]):
        with gm.device("cpu:1"):
            assert place() == 1
            with jax.default_device(devices[2]):
                with gm.device("cpu:0"):
                    assert place() == 0
                assert place() == 2
        assert place() == 3


def test_a_default_that_the_body_configured_is_put_back():
    with gm.device("cpu:1"):
        jax.config.update("jax_default_device", jax.devices()[2])
    assert place() == 0


def test_an_index_that_it_lacks_means_its_first_device_and_is_said_once(capsys):
    for _ in range(2):
        with gm.device("cpu:1"), gm.device("cpu:9"):
            assert place() == 0
    assert "".join(capsys.readouterr()).count("JAX has no cpu:9") == 1


def test_other_threads_are_left_alone_but_a_launch_follows_its_stream():
    seen = []
    with gm.device("cpu:2"), ThreadPoolExecutor() as pool:
        gm.launch(seen.clear)
        gm.synchronize()
        assert pool.submit(place).result() == 0
        gm.launch(lambda: seen.append(place()))
    assert seen == [2]


@pytest.mark.gpus(2)
def test_a_gpu_guard_leaves_a_jax_without_gpus_alone():
    with gm.device(1):
        assert place() == 0
        assert jax.config.jax_default_device is None


def test_a_held_device_holds_it_between_cells():
    shell = Shell("import jax.numpy as jnp")
    shell.ok("%device cpu:2")
    assert shell.ok("jnp.ones(2).device.id") == place() == 2
    assert shell.ok("%%device cpu:3\njnp.ones(2).device.id") == 3
    shell.ok("%device off")
    assert place() == 0


def test_only_its_cuda_errors_are_recorded():
    with pytest.raises(jax.errors.JaxRuntimeError), gm.device("cpu"):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    assert gm.last_error() is None
    with pytest.raises(jax.errors.JaxRuntimeError) as caught, gm.device("cpu"):
        raise jax.errors.JaxRuntimeError("INTERNAL: failed: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal")
    assert gm.last_error().code == 700
    assert caught.value.__notes__[0].startswith("illegal memory access")


@pytest.mark.unforked
def test_a_first_import_inside_a_kernels_cell_is_steered(child_env):
    with extension_loaded(child_env(gpus=0, **FOUR)) as notebook:
        result = notebook.run("%%device cpu:2\nimport jax.numpy as jnp\njnp.ones(2).device.id")
        assert result.value == "2", result.text
        assert notebook.eval("jnp.ones(2).device.id") == 0


@pytest.mark.gpus(3)
@pytest.mark.parametrize("start", [jax.devices, place])
def test_starting_it_leaves_the_other_libraries_on_the_guards_gpu(cp, monkeypatch, start):
    from cuda.bindings import driver

    registration = xla_bridge._backend_factories["cpu"]
    factory = registration.factory

    def as_on_gpus():
        """XLA's GPU client ends with the last GPU's context current."""
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(2)[1])
        return factory()

    monkeypatch.setattr(registration, "factory", as_on_gpus)
    with gm.device(1):
        start()
        assert cp.empty(1).device.id == 1


def test_running_out_beside_jax_names_its_preallocation(cp, machine, monkeypatch):
    """XLA does not run on the simulator, so the test takes its share of the GPU for it."""
    machine.gpus[0].total = 100 * 2**20
    cp.cuda.runtime.malloc(75 * 2**20)
    monkeypatch.setitem(xla_bridge._backends, "cuda", jax.devices()[0].client)
    shell = Shell("import cupy as cp")
    shell.fails("cp.empty(40 * 2**20, 'b')")
    report = str(gm.last_error())
    assert "the rest of this process 75.0 MiB" in report
    assert report.endswith("XLA_PYTHON_CLIENT_PREALLOCATE=false.")


@pytest.mark.gpus(1)
def test_running_out_of_memory_leads_to_its_coalesce(machine, monkeypatch):
    shell = Shell("import jax")
    cell = (
        "raise jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.')"
    )
    assert not hasattr(shell.fails(cell), "__notes__")  # on the CPU
    gm.stream("s", 0)  # starts CUDA in the place of XLA, which does not run on the simulator
    monkeypatch.setattr("gpumagic.libraries.jax.has_started_on_cuda", lambda: True)
    (note,) = shell.fails(cell).__notes__
    assert "cuda:0 has " in note and "XLA_PYTHON_CLIENT_MEM_FRACTION" in note
