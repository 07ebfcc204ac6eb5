"""A real ipyparallel cluster on loopback, driven from a real kernel as a user would.

The tests share it and run in order: those that damage an engine come last.
"""

import re
import socket

import pytest

from notebook import extension_loaded

pytest.importorskip("ipyparallel")
pytestmark = [pytest.mark.unforked, pytest.mark.gpus(3)]

HOST = socket.gethostname()
SETUP = """
import json, os, pathlib, signal, time
import ipyparallel

cluster = ipyparallel.Cluster(n=3, controller_ip="127.0.0.1", location="127.0.0.1", log_level=40)
client = cluster.start_and_connect_sync()
pids = client[:].apply_async(os.getpid).get_dict()

def engines():
    return {engine.id: engine for engine in gpumagic.status(cluster=client).engines}

def states():
    return [engine.state for engine in engines().values()]

def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, gpumagic.status(cluster=client)
        time.sleep(0.1)

def panel_states():
    return [engine["state"] for engine in panel.get_state()["_engines"]["engines"]]

def on_engines(source, targets=None):
    view = client[:] if targets is None else client[targets]
    return view.apply_sync(lambda source: eval(source, globals()), source)
"""


@pytest.fixture(scope="module")
def notebook(child_env, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("cluster"))
    # Every engine inherits this rank, as from one Slurm job step.
    env = child_env(SLURM_LOCALID="0", TMPDIR=folder, IPYTHONDIR=folder)
    with extension_loaded(env, SETUP) as notebook:
        try:
            yield notebook
        finally:
            notebook.run("cluster.stop_cluster_sync()")


def run(notebook, source):
    result = notebook.run(source)
    assert result.ename is None, result.text
    return result


def test_an_engine_that_is_busy_or_lacks_gpumagic_says_so_beside_the_others(notebook):
    run(
        notebook,
        """
client[1].execute('''
import sys
class Hidden:
    def find_spec(name, path=None, target=None):
        if name == "gpumagic":
            raise ModuleNotFoundError("No module named 'gpumagic'")
sys.meta_path.insert(0, Hidden)''', block=True)
gate = pathlib.Path(os.environ["TMPDIR"], "gate")
WAIT = f"import os, time\\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)"
job = client[2].execute(WAIT)
until(lambda: states() == ["live", "unavailable", "silent"])""",
    )
    text = notebook.eval("repr(gpumagic.status(cluster=client))")
    assert "Engines: 1 of 3 answering" in text
    assert f"Engine 0 (host {HOST}, rank 0): live" in text
    assert "Engine 1: unavailable\n  gpumagic is not installed on this engine." in text
    assert notebook.eval("[states() for _ in range(3)] and client.queue_status(2)['queue']") == 2
    run(notebook, "gate.touch()\nclient[1].execute('sys.meta_path.remove(Hidden)', block=True)")
    run(notebook, "until(lambda: states() == ['live'] * 3)\ngate.unlink()")


def test_asking_starts_no_cuda_on_engines(notebook):
    assert notebook.eval("[len(e.status.gpus) >= 3 for e in engines().values()]") == [True] * 3
    run(notebook, "%px from gpumagic.backends.cuda.detect import cuda_started")
    assert notebook.eval("on_engines('cuda_started()')") == [False] * 3


def test_asking_adds_nothing_to_the_client_or_the_hub(notebook):
    kept = "len(client.history), len(client.results), len(client.outstanding), client.hub_history()"
    done = "client.queue_status()"
    run(notebook, "until(lambda: not client.queue_status(0)['queue'])\ntime.sleep(0.5)")
    before = notebook.eval(f"{kept}, {done}")
    run(notebook, "for _ in range(20): states()")
    assert notebook.eval(f"{kept}, {done}") == before


def test_each_engine_gets_its_own_gpu(notebook):
    run(notebook, "%px %load_ext gpumagic")
    run(notebook, "%px import cupy, gpumagic, sample_kernels as kernels")
    body = "x = cupy.empty(4)\nx.device.use()"  # as CuPy does by itself for a first compile
    run(notebook, f"%%px --out job\n%%device local --stream mine\n{body}")
    run(notebook, "job.wait_for_output()")
    assert "run %px %device local first" in notebook.eval("''.join(job.stderr)")
    devices = notebook.eval("on_engines('x.device.id')")
    assert sorted(devices) == [0, 1, 2]
    shown = notebook.eval("json.loads(json.dumps(gpumagic.status(cluster=client).to_dict()))")
    for engine, device in zip(shown["engines"], devices, strict=True):
        assert (engine["host"], engine["rank"]) == (HOST, device)
        streams = [(each["name"], each["device"]) for each in engine["status"]["streams"]]
        assert ("mine", f"cuda:{device}") in streams


def test_an_engine_is_watched_while_its_cell_runs(notebook):
    run(
        notebook,
        """
job = client[2].execute("%%device local --stream long\\n" + WAIT)
until(lambda: any(s.name == "long" and s.busy for s in engines()[2].status.streams))
seen = engines()[2]
gate.touch()
job.get()""",
    )
    assert notebook.eval("seen.state, seen.status.device.index == seen.rank") == ("live", True)


def test_a_failed_function_comes_back_with_its_host_and_rank(notebook):
    result = notebook.run("""
def work():
    import gpumagic
    with gpumagic.device("local", stream="s"), gpumagic.annotate("<i>step</i>"):
        import cupy, sample_kernels as kernels
        kernels.noop()((1,), (4096,), ())

client[1].apply_sync(work)""")
    rank = notebook.eval("engines()[1].rank")
    assert result.ename == "RemoteError"
    for line in ('on stream "s"', f"cuda:{rank}", f"on host {HOST}, rank {rank}"):
        assert line in result.text
    html = notebook.eval("gpumagic.status(cluster=client)._repr_html_()")
    assert "&lt;i&gt;step" in html and "<i>" not in html


def test_an_unguarded_functions_report_has_no_frame_of_the_engines(notebook):
    result = notebook.run("""
def allocate():
    import cupy
    cupy.empty(1 << 50)

client[1].apply_sync(allocate)""")
    assert re.search(r"raised by \S+\.py, line 3\n  on host", result.text), result.text
    assert "ipyparallel/engine" not in result.text


@pytest.mark.parametrize(("engine", "then"), [(0, "pass"), (1, "cupy.cuda.Device().synchronize()")])
def test_a_fault_comes_back_with_its_host_rank_and_stack(notebook, engine, then):
    body = f"kernels.run(kernels.illegal_address())\n{then}"
    result = notebook.run(f"%%px --targets {engine}\n%%device local --stream s\n{body}")
    rank = notebook.eval(f"engines()[{engine}].rank")
    for line in ("illegal", 'on stream "s"', f"cuda:{rank}", f"on host {HOST}, rank {rank}"):
        assert line in result.text
    assert notebook.eval(f"engines()[{engine}].status.error.sticky")
    assert notebook.eval("engines()[2].status.error") is None


def test_a_frozen_engine_keeps_its_last_reading_and_recovers(notebook):
    run(notebook, "panel = gpumagic.Dashboard(cluster=client)")
    run(
        notebook,
        """
os.kill(pids[1], signal.SIGSTOP)
try:
    until(lambda: panel_states() == ["live", "silent", "live"])
    frozen = gpumagic.status(cluster=client)
finally:
    os.kill(pids[1], signal.SIGCONT)
until(lambda: panel_states() == ["live"] * 3)""",
    )
    assert notebook.eval("frozen.engines[1].status.error.sticky")
    assert notebook.eval("repr(frozen).count('This reading is stale')") == 1


def test_a_dead_engine_stays_listed_and_its_replacement_takes_its_rank(notebook):
    rank = notebook.eval("engines()[1].rank")
    run(notebook, "os.kill(pids[1], signal.SIGKILL)\ncluster.start_engines_sync(1)")
    run(notebook, "until(lambda: panel_states() == ['live', 'gone', 'live', 'live'])")
    assert notebook.eval("engines()[1].rank, engines()[3].rank") == (rank, rank)


def test_a_closed_client_and_a_wrong_argument_are_explained(notebook):
    assert "takes an ipyparallel Client" in notebook.run("gpumagic.status(cluster=client[:])").text
    run(notebook, "client.close()\nuntil(lambda: panel_states() == ['gone'] * 4)")
    assert "The client is closed." in notebook.eval("repr(panel)")
