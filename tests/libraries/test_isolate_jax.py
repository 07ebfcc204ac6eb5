"""JAX's arrays and settings in an isolated cell, against a plain one."""

import jax
import pytest

from shells import Shell

ISOLATED = "%%device cpu:2 --isolate\n"
SETUP = """\
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

def make():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("rows", "columns"))
    with jax.enable_x64():
        wide = {"int64": jnp.array([2**40 + 1]), "float64": jnp.array([1 + 2**-40])}
    with jax.default_device(jax.devices()[3]):
        uncommitted = jnp.ones(2)
    return wide | {
        "uncommitted": uncommitted,
        "committed": jax.device_put(np.ones(2), jax.devices()[1]),
        "committed and weak": jax.device_put(jnp.asarray(2.0), jax.devices()[1]),
        "sharded": jax.device_put(np.arange(4), NamedSharding(mesh, PartitionSpec("rows"))),
        "explicit": jax.device_put(
            np.arange(4), NamedSharding(jax.make_mesh((4,), ("x",)), PartitionSpec("x"))
        ),
        "weak": jnp.asarray(2.0),
        "bfloat16": jnp.ones((2, 0), jnp.bfloat16),
    }

def describe(arrays):
    return {
        name: (each.tolist(), repr(jax.typeof(each)), each.committed, repr(each.sharding))
        for name, each in arrays.items()
    }
"""


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    jax.config.update("jax_platforms", "cpu")
    return Shell(SETUP)


def test_arrays_keep_their_values_types_and_places_both_ways(shell, capsys):
    shell.ok("%%device cpu:2\nplain = make()")
    shell.ok(f"{ISOLATED}seen = describe(plain); made = make()")
    assert shell.ok("seen") == shell.ok("describe(made)") == shell.ok("describe(plain)")
    assert "gpumagic:" not in "".join(capsys.readouterr())


def test_a_key_a_device_and_a_mesh_travel(shell):
    shell.ok("key, device = jax.random.key(7), jax.devices()[1]")
    shell.ok("mesh = jax.make_mesh((4,), ('x',))")
    drawn = "jax.random.bits(key, (2,)).tolist(), device, mesh"
    assert shell.ok(ISOLATED + drawn) == shell.ok(drawn)


def test_its_settings_travel_both_ways(shell):
    shell.ok("jax.config.update('jax_enable_x64', True); n = jnp.array([2**40 + 1])")
    shell.ok("jax.config.update('jax_legacy_prng_key', 'warn'); nan = jnp.log(-jnp.ones(1))")
    shell.ok(f"{ISOLATED}n = n + 1; jax.config.update('jax_debug_nans', True)")
    assert shell.ok("n.tolist(), jax.config.jax_debug_nans") == ([2**40 + 2], True)
    assert shell.ok(f"{ISOLATED}jax.config.jax_legacy_prng_key == 'warn', nan.shape") == (
        True,
        (1,),
    )
    assert isinstance(shell.fails(f"{ISOLATED}jnp.log(-jnp.ones(1))"), FloatingPointError)


def test_a_training_step_may_donate_its_weights(shell, capsys):
    shell.ok("step = jax.jit(lambda weights: {'w': weights['w'] + 1}, donate_argnums=0)")
    for header in ("%%device cpu:2\n", ISOLATED):
        shell.ok("old = jax.device_put(jnp.zeros(2), jax.devices()[2]); weights = {'w': old}")
        shell.ok(f"{header}weights = step(weights)")
        assert shell.ok("weights['w'].tolist(), old.is_deleted()") == ([1, 1], True)
    assert "gpumagic:" not in "".join(capsys.readouterr())


def test_a_setting_that_is_fixed_by_now_gets_a_notice_and_the_cell_still_commits(shell, capsys):
    shell.ok("jax.devices()")
    shell.ok(f"{ISOLATED}jax.config.update('jax_num_cpu_devices', 8); done = True")
    assert shell.ok("done")
    assert "jax_num_cpu_devices differs" in "".join(capsys.readouterr())


def test_a_result_on_a_device_that_the_notebook_lacks_changes_nothing(shell):
    shell.ok("jax.devices(); x = None")
    cell = "jax.config.update('jax_num_cpu_devices', 8); x = jax.device_put(1, jax.devices()[7])"
    assert "JAX has no cpu:7" in str(shell.fails(ISOLATED + cell))
    assert shell.ok("x is None")
