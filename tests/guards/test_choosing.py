"""Several devices in one header, and devices named by a rule or a UUID."""

import pytest

import gpumagic as gm
from children import run_python
from shells import KERNELS, Shell

WHERE = "gm.current_device().index, [gm.current_stream(i).name for i in range(4)]"


@pytest.mark.gpus(4)
@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("2,1 --stream a,b", (2, ["default", "b", "a", "default"])),
        ("cuda:3, 1 --stream s", (3, ["default", "s", "default", "s"])),
        ("all --stream s", (0, ["s"] * 4)),
        ("$chosen --stream s", (1, ["default", "s", "s", "default"])),
    ],
)
def test_each_listed_device_gets_its_stream(cp, header, expected):
    shell = Shell(KERNELS + "chosen = [cp.cuda.Device(1), 2]")
    assert shell.ok(f"%%device {header}\n{WHERE}") == expected
    assert shell.ok(WHERE) == (0, ["default"] * 4)


@pytest.mark.gpus(2)
def test_a_fault_on_the_second_device_fails_the_cell(cp, surfacing):
    Shell(KERNELS).fails("%%device 0,1 --stream s\nwith gm.DeviceGuard(1):\n    bad(*G)")
    assert gm.last_error().code == 700


@pytest.mark.gpus(2)
def test_a_statement_unfinished_on_several_of_the_cells_streams_is_still_named(cp, surfacing):
    error = Shell(KERNELS).fails("%%device 0,1 --stream s\nbad(*G)\ncp.zeros(1).get()")
    assert f"In[{error.cell}], line 2" in str(gm.last_error())


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("header", "said"),
    [
        ("0,0", "twice"),
        ("0,cpu", "one type"),
        ("0,1 --stream a,b,c", "3 streams"),
        ("0,all", "alone"),
    ],
)
def test_a_bad_list_is_refused(header, said):
    assert said in str(Shell().fails(f"%%device {header}\npass"))


@pytest.mark.gpus(1)
def test_under_the_fallback_a_list_may_run_past_the_last_gpu(cp, monkeypatch):
    monkeypatch.setenv("GPUMAGIC_FALLBACK", "cpu")
    with gm.device([0, 99], stream="s"):
        assert gm.current_stream(0).name == gm.current_stream("cpu:99").name == "s"


def test_auto_takes_the_freest_gpu_once_and_says_so(machine, capsys):
    for gpu in machine.gpus:
        gpu.used = 0 if gpu is machine.gpus[2] else 2**30
    for _ in range(2):
        with gm.device("auto"):
            assert gm.current_device() == gm.Device("cuda:2")
        machine.gpus[2].used = 2**31
    assert capsys.readouterr().err.count("auto is cuda:2") == 1
    assert machine.contexts == [2]


@pytest.mark.unforked
def test_auto_is_the_cpu_with_no_gpu(child_env):
    program = "import gpumagic as gm\nwith gm.device('auto'): print(gm.current_device())"
    child = run_python(program, child_env(gpus=0))
    assert child.stdout == "cpu:0\n"
    assert "no GPU" in child.stderr


@pytest.mark.unforked
def test_a_uuid_finds_its_gpu_whatever_cudas_order(child_env, machine):
    program = f"""
        import gpumagic as gm
        with gm.device({machine.gpus[2].uuid[:12].upper()!r}):
            print(gm.current_device(), [gpu.nvml_index for gpu in gm.status().gpus])
    """
    child = run_python(program, child_env(SIMULATOR_ORDER="2,0,1,3"))
    assert child.stdout == "cuda:0 [2, 0, 1, 3]\n"


@pytest.mark.unforked
def test_a_mig_instance_is_found_by_its_uuid(child_env, machine):
    program = """
        import os, gpumagic as gm, testbed
        hidden, seen = (instance.uuid for instance in testbed.machine.gpus[1].instances)
        os.environ["CUDA_VISIBLE_DEVICES"] = seen
        with gm.device(seen):
            print(gm.current_device(), gm.status().gpus[0].uuid == seen)
        gm.stream("s", hidden)
    """
    child = run_python(program, child_env(SIMULATOR_MIG="1"), check=False)
    assert child.stdout == "cuda:0 True\n"
    assert "Put it in CUDA_VISIBLE_DEVICES" in child.stderr


@pytest.mark.gpus(2)
@pytest.mark.parametrize(("uuid", "said"), [("GPU-", "several"), ("GPU-zz", "Choose from GPU-")])
def test_a_uuid_that_names_no_one_gpu_is_refused(uuid, said):
    assert said in str(Shell().fails(f"%%device {uuid}\npass"))


def test_changing_the_visible_devices_too_late_gets_one_warning(cp, machine, capsys):
    shell = Shell("import os, cupy")
    shell.ok("os.environ['CUDA_VISIBLE_DEVICES'] = '1,2'")
    assert not machine.initialized
    started = shell.run("cupy.zeros(1);").execution_count
    assert not capsys.readouterr().err
    shell.ok("%env CUDA_VISIBLE_DEVICES=3")
    shell.ok("pass")
    assert capsys.readouterr().err.count(f"CUDA started in In[{started}]") == 1
