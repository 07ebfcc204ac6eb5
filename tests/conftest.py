"""Runs each test in its own fork, on the simulator or, with --gpu, on real hardware."""

import gc
import importlib
import importlib.util
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from hypothesis import settings

import gpumagic
import testbed
from gpumagic.backends.cuda import packages

os.environ["GPUMAGIC_RAISE"] = "1"  # so that no test passes over a bug that was contained
os.environ["COLUMNS"] = "1000"  # so that a test finds a sentence whole; test_layout.py unsets it
# Hundreds of short-lived children would each start a pool of spinning threads.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# A word in the name of a file in tests/libraries, and the module that the file then needs.
LIBRARIES = {"torch": "torch", "numba": "numba_cuda", "jax": "jax", "transformers": "transformers"}

# What a shell or a first GPU call imports when it first needs it. None of these starts CUDA.
LAZY_MODULES = [
    *("IPython.core.completer", "IPython.core.completerlib", "IPython.core.magics"),
    *("IPython.core.logger", "IPython.core.oinspect", "pygments.formatters.terminal256"),
    *("cupy", "cuda.bindings.driver", "psutil", "pynvml"),
]

SIMULATOR_GPUS = 4
STRESS_SECONDS = 3600
GPU_COUNT = pytest.StashKey[int]()
WHY_NO_SIMULATOR = pytest.StashKey[str]()

COUNT_REAL_GPUS = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
driver.cuInit(0)
driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


class SkipsFailTheRun:
    def __init__(self):
        self.skips = 0

    def pytest_runtest_logreport(self, report):
        self.skips += report.skipped and not hasattr(report, "wasxfail")

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.skips and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.skips:
            terminalreporter.write_line(f"--no-skips: {self.skips} skipped", red=True)


class SkippedModule(pytest.Module):
    def collect(self):
        pytest.skip(f"{self.path.name} needs {missing_library(self.path)}")


def missing_library(path):
    """What a test file lacks, if anything. Nothing is imported to find out."""
    if path.parent != Path(__file__).parent / "libraries":
        return None
    for word in LIBRARIES.keys() & path.stem.split("_"):
        if not importlib.util.find_spec(LIBRARIES[word]):
            return LIBRARIES[word]
        if word == "torch" and not packages.torch_cuda():
            return "a build of torch for CUDA"
    return None


def pytest_ignore_collect(collection_path, config):
    # `make test-all` has an environment for these. Elsewhere only --gpu shows them as skipped.
    return True if missing_library(collection_path) and not config.getoption("--gpu") else None


def pytest_pycollect_makemodule(module_path, parent):
    if missing_library(module_path):
        return SkippedModule.from_parent(parent, path=module_path)
    return None


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs, not the simulator")
    parser.addoption("--no-skips", action="store_true", help="fail the run if any test is skipped")
    parser.addoption("--stress", action="store_true", help="run the long forms of stress tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "stress: has a long form, which --stress selects")
    config.addinivalue_line("markers", "gpus(n): needs n GPUs and cuda-bindings")
    config.addinivalue_line("markers", "needs(package, version): skipped with an older version")
    config.addinivalue_line("markers", "hardware: the simulator cannot run it; --gpu selects it")
    config.addinivalue_line("markers", "unforked: runs in pytest's process; must not start CUDA")
    if config.getoption("--no-skips"):
        config.pluginmanager.register(SkipsFailTheRun())
    if config.getoption("--gpu"):
        # Counting starts CUDA, which this process must not do before it forks.
        counted = subprocess.run([sys.executable, "-c", COUNT_REAL_GPUS], capture_output=True)
        config.stash[GPU_COUNT] = int(counted.stdout or 0)
        return
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        os.environ.pop(name, None)
    try:
        testbed.install(SIMULATOR_GPUS)
    except testbed.UnavailableError as error:
        config.stash[GPU_COUNT] = 0
        config.stash[WHY_NO_SIMULATOR] = str(error)
        return
    config.stash[GPU_COUNT] = SIMULATOR_GPUS
    import_before_forking()


def import_before_forking():
    """Imports once what every fork would. Tests in fresh interpreters cover the lazy loading."""
    own = [each.name for each in pkgutil.walk_packages(gpumagic.__path__, "gpumagic.")]
    for name in LAZY_MODULES + [each for each in own if not re.search("__main__|simulat", each)]:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)


def pytest_generate_tests(metafunc):
    if "surfacing" in metafunc.fixturenames and not metafunc.config.getoption("--gpu"):
        metafunc.parametrize("surfacing", ["late", "early"], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # A real GPU cannot be given a planted fault, and the simulator cannot run every test.
    if config.getoption("--gpu"):
        left_out = [item for item in items if "plant" in item.fixturenames]
    else:
        left_out = [item for item in items if item.get_closest_marker("hardware")]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    # Forked tests go first: a fork would inherit the others' live fixtures, and tear them down.
    items.sort(key=lambda item: item.get_closest_marker("unforked") is not None)
    for item in items:
        if config.getoption("--stress") and item.get_closest_marker("stress"):
            item.add_marker(pytest.mark.timeout(STRESS_SECONDS), append=False)
        if not item.get_closest_marker("unforked"):
            # This moves the timer into the fork, where it ends one test and not the whole run.
            limit = item.get_closest_marker("timeout") or pytest.mark.timeout.mark
            in_fork = pytest.mark.timeout(*limit.args, **{**limit.kwargs, "func_only": True})
            item.add_marker(in_fork, append=False)
    # Otherwise every fork would make a base folder of its own, and never clean it up.
    config._tmp_path_factory.getbasetemp()
    gc.freeze()  # or each fork's collections would walk, and so copy, all that is loaded by now


def run_and_exit(item, results):
    try:
        serialize = item.config.hook.pytest_report_to_serializable
        reports = runtestprotocol(item, log=False)
        pickle.dump([serialize(config=item.config, report=each) for each in reports], results)
        results.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def reports_from_fork(item):
    with tempfile.TemporaryFile() as results:
        if not (child := os.fork()):
            run_and_exit(item, results)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        results.seek(0)
        if pickled := results.read():
            restore = item.config.hook.pytest_report_from_serializable
            return [restore(config=item.config, data=each) for each in pickle.loads(pickled)]
    death = f"the test's process ended with status {code} before it could report"
    return [pytest.TestReport(item.nodeid, item.location, {}, "failed", death, "call")]


# pytest-forked does this too, but its version 1.7.5 cannot pass on the reports of pytest 9.2.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if item.get_closest_marker("unforked") or not hasattr(os, "fork"):
        return None
    # A test that ran in this process may have left another folder's fixtures set up.
    item.session._setupstate.teardown_exact(item)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports_from_fork(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def skip_without_simulator(config):
    if WHY_NO_SIMULATOR in config.stash:
        pytest.skip(config.stash[WHY_NO_SIMULATOR])


def skip_without_gpus(config, needed):
    skip_without_simulator(config)
    if config.stash[GPU_COUNT] < needed:
        pytest.skip(f"needs {needed} GPUs, found {config.stash[GPU_COUNT]}")
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        pytest.skip("needs cuda-bindings")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpus"):
        skip_without_gpus(item.config, *marker.args)
    for marker in item.iter_markers("needs"):
        package, oldest = marker.args
        if packages.numbers(packages.version(package)) < packages.numbers(oldest):
            pytest.skip(f"needs {package} {oldest} or newer")


@pytest.fixture(scope="session")
def gpu_count(pytestconfig):
    return pytestconfig.stash[GPU_COUNT]


@pytest.fixture(scope="session")
def size(pytestconfig):
    """Chooses between a stress test's quick form and its long one."""
    return lambda quick, long: long if pytestconfig.getoption("--stress") else quick


@pytest.fixture
def cp(pytestconfig):
    skip_without_gpus(pytestconfig, 1)
    return pytest.importorskip("cupy")


@pytest.fixture
def machine(pytestconfig):
    """The model behind the simulator."""
    if pytestconfig.getoption("--gpu"):
        pytest.skip("needs the simulator")
    skip_without_simulator(pytestconfig)
    return testbed.machine


@pytest.fixture
def surfacing(request):
    """Runs the test with faults that surface as late, and then as early, as they can."""
    if request.config.getoption("--gpu"):
        yield "hardware"
        return
    model = request.getfixturevalue("machine")
    model.early = request.param == "early"
    yield request.param
    model.early = False


@pytest.fixture(scope="session")
def child_env(pytestconfig):
    """Makes the environment for a child process or a Jupyter kernel."""

    def on_simulator(gpus=SIMULATOR_GPUS, early=False, **env):
        if gpus:
            skip_without_simulator(pytestconfig)
        return testbed.environment(gpus, early, **env)

    def on_hardware(gpus=SIMULATOR_GPUS, early=False, **env):
        real = dict(os.environ)
        real.pop("PYTEST_CURRENT_TEST", None)
        if not gpus:
            real["CUDA_VISIBLE_DEVICES"] = ""
        real |= env
        folders = filter(None, [str(Path(__file__).parent / "support"), real.get("PYTHONPATH")])
        return real | {"PYTHONPATH": os.pathsep.join(folders)}

    return on_hardware if pytestconfig.getoption("--gpu") else on_simulator
