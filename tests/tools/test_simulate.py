"""`gpumagic simulate` and `%gpu simulate`: the simulator as users get it."""

import subprocess
import sys

import pytest

from notebook import Notebook

pytestmark = pytest.mark.unforked
COUNT = "import cupy, sys; print(cupy.cuda.runtime.getDeviceCount(), sys.argv[1:]); sys.exit(3)"
OVERRUN = """\
import cupy as cp
k = cp.RawKernel('extern "C" __global__ void fault_700(float* x, int i) { x[i] = 1; }', "fault_700")
x = cp.zeros(4, "f")
"""


@pytest.fixture
def env(machine, cp, child_env):
    return child_env(gpus=0)


@pytest.fixture
def simulate(env, tmp_path):
    def simulate(*words, **more):
        command = [sys.executable, "-m", "gpumagic", "simulate", *words]
        options = {"cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run(command, env=env | more, **options)

    return simulate


@pytest.mark.parametrize(
    ("words", "gpus"),
    [("count.py", 2), ("--gpus 4 -m count", 4), ("--gpus 1 env python count.py", 1)],
)
def test_a_script_a_module_or_a_command_keeps_its_arguments_and_status(
    simulate, tmp_path, words, gpus
):
    (tmp_path / "count.py").write_text(COUNT)
    words = [sys.executable if word == "python" else word for word in words.split()]
    done = simulate(*words, "--gpus", "7")
    assert (done.returncode, done.stdout) == (3, f"{gpus} ['--gpus', '7']\n"), done.stderr
    assert done.stderr.count("simulated on the CPU") == 1


@pytest.mark.parametrize(
    ("words", "more", "said"),
    [
        ("--gpus 0 true", {}, "from 1 to 8"),
        ("", {}, "name a script"),
        ("nothing.py", {}, "no file 'nothing.py'"),
        ("-m this", {"PATH": ""}, "needs a C compiler"),
    ],
)
def test_what_cannot_run_gets_one_line(simulate, words, more, said):
    done = simulate(*words.split(), **more)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and done.stderr.count("\n") == 1


def test_a_notebook_simulates_only_on_request_and_says_so(env):
    with Notebook(env) as notebook:
        notebook.run("%load_ext gpumagic\nimport gpumagic, sys, time, sample_kernels")
        assert "%gpu simulate" in notebook.run("%%device 0\npass").traceback
        assert "%gpu simulate" in notebook.run("%gpu").text
        assert not notebook.eval("[name for name in sys.modules if 'simulator' in name]")
        assert "from 1 to 8" in notebook.run("%gpu simulate many").traceback
        assert "3 GPUs are simulated" in notebook.run("%gpu simulate 3").stdout
        assert "These GPUs are simulated" in notebook.run("%gpu").text

        # The name would be a planted fault in the tests' own simulator.
        done = notebook.run(f"%%device 2 --time\n{OVERRUN}k((1,), (1,), (x, 0))")
        assert done.ok and "the GPU is simulated" in done.stdout and not done.displays
        assert notebook.run("%%device 2 --isolate\nx.tolist()").value == "[1.0, 0.0, 0.0, 0.0]"
        assert notebook.run("%%device 2 --check\nk((1,), (1,), (x, 4))").ename == "BoundsError"

        notebook.run("%%device 1 --async\nsample_kernels.run(sample_kernels.spin(600_000))")
        assert notebook.run("while not gpumagic.status().gpus[1].utilization: time.sleep(0.05)").ok


def test_after_an_import_it_says_to_restart(env):
    with Notebook(env) as notebook:
        refused = notebook.run("%load_ext gpumagic\nimport cupy\n%gpu simulate")
    assert "cupy is loaded already. Restart" in refused.traceback


EVERYDAY = """\
import cupy as cp, numpy as np
a = np.random.default_rng(0).random((4, 4))
for text in [
    "a @ a", "a.dot(a[0])", "xp.einsum('ij,kj', a, a)", "xp.tensordot(a, a[:, :2], 1)",
    "xp.sort(a, 0)", "xp.argsort(a)", "xp.lexsort(a)", "xp.linalg.inv(a)", "xp.fft.rfft(a)",
]:
    found = eval(text, {"xp": cp, "a": cp.asarray(a)})
    np.testing.assert_allclose(found.get(), eval(text, {"xp": np, "a": a}), err_msg=text)
if "descending" in cp.argsort.__doc__:  # from CuPy 14.3
    assert cp.argsort(cp.asarray([1, np.nan, 2, 1]), descending=True).tolist() == [2, 0, 3, 1]
def draw():
    cp.random.seed(5)
    return cp.random.rand(9999).get(), cp.random.normal(3, 2, 9999).get()
uniform, normal = draw()
assert (uniform == draw()[0]).all() and 0 <= uniform.min() and uniform.max() < 1
np.testing.assert_allclose([uniform.mean(), normal.mean(), normal.std()], [0.5, 3, 2], rtol=0.05)
for generator in (cp.random.default_rng(0), cp.random.Generator(cp.random.XORWOW(1))):
    assert len(set(generator.random(out=cp.zeros(4)).tolist())) == 4
try:
    cp.cuda.runtime.mallocAsync(8, 0)
except cp.cuda.runtime.CUDARuntimeError:
    print("refused")
"""


def test_everyday_cupy_gives_numpys_results_and_the_rest_is_refused_by_name(simulate, tmp_path):
    (tmp_path / "a.py").write_text(EVERYDAY)
    done = simulate("a.py")
    assert done.stdout == "refused\n" and "cannot run cupy.mallocAsync" in done.stderr, done.stderr
