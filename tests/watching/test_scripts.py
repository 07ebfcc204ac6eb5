"""`gpumagic run`, `gpumagic status`, and watching in blocks and decorated functions."""

import json
import py_compile
import subprocess
import sys

import pytest

import gpumagic as gm
import sample_kernels as kernels

FAULTY = """\
import sys, sample_kernels as kernels
def step(kernel):
    kernel((1,), (1,), ())
def main():
    step(kernels.noop())
    step(kernels.illegal_address())
main()
"""
LOOKS = """\
import atexit, os, pickle, sys
class Own: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
print(sys.argv, __name__, __file__, os.path.abspath(sys.path[0]), __package__, __spec__ is None)
print(sorted(globals()), sys.modules["__main__"].__dict__ is globals())
"""
ENDINGS = ["", "sys.exit(3)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt", "x = = 1"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_runs_as_under_python(command, tmp_path, ending):
    (tmp_path / "looks.py").write_text(LOOKS + ending)
    words = "looks.py", "--device", "7", "-m", "a b"
    plain, ours = command(*words, gpus=0), command("-m", "gpumagic", "run", *words, gpus=0)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.splitlines()[-1:] == plain.stderr.splitlines()[-1:]
    assert "gpumagic/" not in ours.stderr


@pytest.mark.parametrize("words", [("-m", "looks", "-x"), ("folder", "-x")])
def test_a_module_and_a_folder_run_as_under_python(command, tmp_path, words):
    (tmp_path / "folder").mkdir()
    for name in ("looks.py", "folder/__main__.py"):
        (tmp_path / name).write_text(LOOKS)
    plain, ours = command(*words, gpus=0), command("-m", "gpumagic", "run", *words, gpus=0)
    assert (ours.returncode, ours.stdout) == (0, plain.stdout)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("flags", "ending", "verb", "status"),
    [
        ("", "", "queued", 1),
        ("", "sys.exit(0)", "queued", 1),
        ("", "sys.exit(5)", "queued", 5),
        ("--device 1 --stream s", "import cupy; cupy.zeros(1).get()", "queued", 1),
        ("--step", "", "caused", 1),
    ],
)
def test_a_fault_fails_the_run_with_its_stack(cp, command, tmp_path, flags, ending, verb, status):
    (tmp_path / "train.py").write_text(FAULTY + ending)
    done = command("-m", "gpumagic", "run", *flags.split(), "train.py")
    lines = done.stderr.splitlines()
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    first = lines.index("  while running kernel fault_700")
    assert lines[first + 2 : first + 7] == [
        "  train.py, line 3, in step",
        "        2  def step(kernel):",
        "  --->  3      kernel((1,), (1,), ())",
        "  in main, train.py, line 6:  step(kernels.illegal_address())",
        f"  {verb} by train.py, line 7:  main()",
    ]
    assert ("cuda:1" in done.stderr) == ("--device" in flags)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name a script"),
        (["missing.py"], "no file 'missing.py'"),
        (["--device", "tpu", "empty.py"], "not a device"),
        (["--async", "empty.py"], "--async"),
    ],
)
def test_bad_usage_gets_one_clear_error(command, tmp_path, words, said):
    (tmp_path / "empty.py").touch()
    done = command("-m", "gpumagic", "run", *words, gpus=0)
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr


def test_status_prints_the_table_or_json(machine, command):
    assert "Simulated GPU" in command("-m", "gpumagic", "status").stdout
    assert len(json.loads(command("-m", "gpumagic", "status", "--json").stdout)["gpus"]) == 2


@pytest.mark.parametrize(
    ("flags", "verb"), [({"trace": True}, "queued"), ({"step": True}, "caused")]
)
def test_a_block_watches_its_calls(cp, surfacing, flags, verb):
    with pytest.raises(gm.LaunchError), gm.device(0, **flags):
        kernels.run(kernels.noop())
        kernels.run(kernels.illegal_address())
    record = gm.last_error()
    assert [frame.function for frame in record.stack[:2]] == [
        "run",
        "test_a_block_watches_its_calls",
    ]
    assert record.messages[4].startswith(f"{verb} by ") and "pytest" not in record.messages[3]


def test_a_decorated_function_is_named_and_not_its_caller(cp, surfacing):
    @gm.device(0)
    def step():
        kernels.run(kernels.unwatched(kernels.illegal_address()))

    with pytest.raises(gm.LaunchError):
        step()
    assert gm.last_error().messages[1].endswith(": def step(): ...")


@pytest.mark.parametrize("then", ["pass", "import cupy; cupy.zeros(1).get()"])
def test_a_thread_that_outlives_the_script_fails_the_run_too(cp, command, tmp_path, then):
    late = f"def late():\n    threading.main_thread().join()\n    main()\n    {then}\n"
    start = f"import threading\n{late}threading.Thread(target=late).start()"
    (tmp_path / "train.py").write_text(FAULTY.removesuffix("main()\n") + start)
    done = command("-m", "gpumagic", "run", "train.py")
    assert done.returncode == 1 and "in main, train.py, line 6" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_pyc_file_and_standard_input_run_as_under_python(command, tmp_path):
    (tmp_path / "looks.py").write_text(LOOKS)
    py_compile.compile(tmp_path / "looks.py", tmp_path / "looks.pyc")
    for words in (["looks.pyc", "-x"], ["-", "-x"]):
        plain = command(*words, gpus=0, input=LOOKS)
        ours = command("-m", "gpumagic", "run", *words, gpus=0, input=LOOKS)
        assert plain.stdout and (ours.stdout, ours.stderr) == (plain.stdout, "")


def test_exit_handlers_see_the_uncaught_error(command, tmp_path):
    (tmp_path / "a.py").write_text(
        "import atexit, sys; atexit.register(lambda: print(repr(sys.last_value))); {}[1]"
    )
    assert command("-m", "gpumagic", "run", "a.py", gpus=0).stdout == "KeyError(1)\n"


@pytest.mark.gpus(1)
@pytest.mark.parametrize("as_module", [False, True])
def test_a_deleted_working_directory_does_no_harm(cp, child_env, tmp_path, as_module):
    (tmp_path / "a.py").write_text(f"import sys; print(sys.path)\n{FAULTY}")
    target = ["-m", "a"] if as_module else [str(tmp_path / "a.py")]

    def run(*words):
        (gone := tmp_path / "gone").mkdir()
        return subprocess.run(
            [sys.executable, *words, *target],
            cwd=gone,
            preexec_fn=gone.rmdir,
            env=child_env(PYTHONPATH=str(tmp_path)),
            capture_output=True,
            text=True,
        )

    plain, ours = run(), run("-m", "gpumagic", "run")
    assert plain.stdout and ours.stdout == plain.stdout and "a.py, line 4" in ours.stderr, (
        ours.stderr
    )
