"""`gpumagic run` with a command, the children of a program, and faults that it catches."""

import os
import sys

import pytest
from test_scripts import FAULTY

RUN = "-m", "gpumagic", "run"
CAUGHT = """\
import sys, gpumagic, cupy
gpumagic.watch()
import sample_kernels as kernels
try:
    kernels.illegal_address()((1,), (1,), ())
    cupy.cuda.Device().synchronize()
except Exception:
    {}
"""
CHILD = """\
import multiprocessing, sys
def work():
    import cupy
    code = 'extern "C" __global__ void k(int* x) {{ x[{}] = 1; }}'
    try:
        cupy.RawKernel(code, "k")((1,), (1,), (cupy.zeros(4, "i"),))
    except IndexError:
        import gpumagic
        print(gpumagic.last_error(), file=sys.stderr)
    cupy.cuda.Device().synchronize()
if __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work, name="worker")
    child.start()
    child.join()
"""


@pytest.fixture
def python(monkeypatch):
    folder, name = os.path.split(sys.executable)
    monkeypatch.setenv("PATH", os.pathsep.join([folder, os.environ["PATH"]]))
    return name


@pytest.mark.parametrize("code", ["''", "0.0", "[]", "None", "False", "True", "256"])
def test_the_status_is_pythons(command, tmp_path, code):
    (tmp_path / "a.py").write_text(f"import sys; sys.exit({code})")
    plain, ours = command("a.py", gpus=0), command(*RUN, "a.py", gpus=0)
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr)


@pytest.mark.parametrize("as_command", [False, True])
def test_a_module_beside_the_script_comes_first_as_under_python(
    python, command, tmp_path, as_command
):
    names = ["json", "argparse", "dataclasses", "ctypes", "os", "stat", "time"]
    (folder := tmp_path / "src").mkdir()
    for name in names:
        (folder / f"{name}.py").write_text("own = True")
    (folder / "a.py").write_text(f"print([hasattr(__import__(n), 'own') for n in {names}])")
    plain = command("src/a.py", gpus=0)
    ours = command(*RUN, *[python] * as_command, "src/a.py", gpus=0)
    assert "True" in plain.stdout and (ours.stdout, ours.stderr) == (plain.stdout, "")


def test_a_commands_python_is_watched_and_has_its_own_sitecustomize(cp, python, command, tmp_path):
    (tmp_path / "a.py").write_text(
        f"import sitecustomize; print(sitecustomize.__file__)\n{FAULTY}"
        "import cupy; cupy.cuda.Device().synchronize()"
    )
    done = command(*RUN, "sh", "-c", f"LOCAL_RANK=1 {python} a.py")
    assert done.returncode == 1 and done.stdout == command("a.py").stdout
    assert done.stderr.count("a.py, line 4, in step") == 1 and ", rank 1" in done.stderr


def test_a_command_keeps_its_status_and_refuses_other_flags(python, command):
    assert command(*RUN, "--check", sys.executable, "-c", "exit(7)", gpus=0).returncode == 7
    done = command(*RUN, "--step", python, "-c", "print(1)", gpus=0)
    assert (done.returncode, done.stdout) == (2, "") and "only --check" in done.stderr


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(
    ("flags", "index", "said"),
    [([], "1L << 40", "while running kernel k"), (["--check"], "4", "kernel k writes x[4]")],
)
def test_a_child_of_multiprocessing_is_watched(
    cp, python, command, tmp_path, method, flags, index, said
):
    (tmp_path / "a.py").write_text(CHILD.format(index))
    told = command(*RUN, *flags, python, "a.py", method).stderr
    assert told.count(said) == 1 and 'in process "worker"' in told, told
    assert "queued by a.py, line 6: cupy.RawKernel(" in told, told


@pytest.mark.parametrize(
    ("handler", "status"),
    [("pass", 0), ("sys.exit(3)", 3), ("raise", 1), ("print(gpumagic.last_error().kernel)", 0)],
)
def test_a_caught_fault_is_printed_once_at_the_exit(cp, command, tmp_path, handler, status):
    (tmp_path / "a.py").write_text(CAUGHT.format(handler))
    for words, expected in (((), status), (RUN, status or 1)):
        done = command(*words, "a.py")
        assert done.returncode == expected and done.stderr.count("queued by") == 1, done.stderr
        assert done.stdout == "fault_700\n" * ("print" in handler)


POOL = """\
import cupy, gpumagic, multiprocessing, sample_kernels as kernels
def work():
    kernels.illegal_address()((1,), (1,), ())
    cupy.cuda.Device().synchronize()
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            pool.apply(work)
        except Exception:
            print(cupy.ones(1), gpumagic.last_error())
"""


def test_a_pools_worker_reports_its_own_fault_and_the_parent_has_none(cp, command, tmp_path):
    (tmp_path / "a.py").write_text(POOL)
    done = command(*RUN, "a.py")
    assert (done.returncode, done.stdout) == (0, "[1.] None\n"), done.stderr
    assert done.stderr.count("by a.py, line 3") == 1 and "SpawnPoolWorker" in done.stderr


OWN_MODULES = ["signal", "logging", "token", "copy", "json", "ctypes", "select", "dataclasses"]


@pytest.mark.parametrize("as_command", [False, True])
def test_a_folder_that_the_script_adds_comes_first_as_under_python(
    python, command, tmp_path, as_command
):
    (tmp_path / "lib").mkdir()
    for name in OWN_MODULES:
        (tmp_path / "lib" / f"{name}.py").write_text("own = True")
    (tmp_path / "a.py").write_text(
        "import sys; sys.path.insert(0, 'lib')\n"
        f"print([hasattr(__import__(name), 'own') for name in {OWN_MODULES}])"
    )
    ours = command(*RUN, *[python] * as_command, "a.py", gpus=0)
    plain = command("a.py", gpus=0)  # some builds of Python have `select` built in
    assert plain.stdout.count("True") >= len(OWN_MODULES) - 1
    assert (ours.stdout, ours.stderr) == (plain.stdout, "")


@pytest.mark.parametrize("as_command", [False, True])
def test_a_script_with_modules_of_pythons_names_is_still_watched(
    cp, python, command, tmp_path, as_command
):
    (tmp_path / "lib").mkdir()
    for name in ("socket", "uuid"):
        (tmp_path / "lib" / f"{name}.py").write_text("own = True")
    (tmp_path / "a.py").write_text(
        "import sys; sys.path.insert(0, 'lib'); sys.modules.pop('uuid', 0); import socket, uuid\n"
        f"{FAULTY}print(socket.own, uuid.own, sys.modules['socket'] is socket)\n"
        "import cupy; cupy.cuda.Device().synchronize()"
    )
    done = command(*RUN, *[python] * as_command, "a.py")
    assert done.stdout == "True True True\n" and "a.py, line 4" in done.stderr, done.stderr


def test_a_module_that_gpumagic_has_loaded_is_not_run_again(command, tmp_path):
    (tmp_path / "a.py").write_text(
        "import logging, sys, gpumagic.core.bugs as bugs\n"
        "print(logging is bugs.logging, logging.__spec__.loader is logging.__loader__,"
        " 'threading' in sys.modules)"
    )
    assert command(*RUN, "a.py", gpus=0).stdout == "True True True\n"


def test_a_child_loads_nothing_until_it_imports_a_gpu_library(cp, python, command):
    program = "import sys; print(sorted(sys.modules))"
    assert (
        command(*RUN, python, "-c", program, gpus=0).stdout == command("-c", program, gpus=0).stdout
    )
    assert "'gpumagic'" in command(*RUN, python, "-c", f"import cupy; {program}").stdout


def test_a_childs_own_except_hook_still_runs(cp, python, command, tmp_path):
    (tmp_path / "a.py").write_text(
        f"import sys; sys.excepthook = lambda *_: print('mine')\n{FAULTY}"
        "import cupy; cupy.cuda.Device().synchronize()"
    )
    done = command(*RUN, python, "a.py")
    assert done.stdout.startswith("mine\n") and "a.py, line 4" in done.stderr


def test_a_childs_thread_may_be_importing_during_its_first_gpu_import(cp, python, command):
    program = (
        "import threading, faulthandler; faulthandler.dump_traceback_later(60, exit=True)\n"
        "thread = threading.Thread(target=__import__, args=['logging']); thread.start()\n"
        "import cupy; thread.join(); print(type(cupy.__spec__.loader).__name__)"
    )
    assert command(*RUN, python, "-c", program).stdout == "SourceFileLoader\n"


def test_a_childs_own_logging_may_lie_below_its_python_path(python, command, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "logging.py").write_text("own = True")
    (tmp_path / "tools" / "a.py").write_text("import logging, cupy; print(logging.own)")
    line = f"PYTHONPATH=$PYTHONPATH:{tmp_path} {python} tools/a.py"
    done = command(*RUN, "sh", "-c", line, gpus=0)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_module_made_from_its_spec_is_a_fresh_one(command, tmp_path):
    (tmp_path / "a.py").write_text(
        "import importlib.util as util\n"
        "spec = util.find_spec('shlex'); fresh = util.module_from_spec(spec)\n"
        "spec.loader.exec_module(fresh)\n"
        "import shlex; print(fresh is not shlex, fresh.quote('a b'))"
    )
    assert command(*RUN, "a.py", gpus=0).stdout == "True 'a b'\n"
