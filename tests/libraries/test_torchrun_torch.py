"""`gpumagic run` in front of torchrun."""

import os
import socket
import subprocess
import sys

import pytest

TRAIN = """\
import os, torch, testbed
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo")
testbed.machine.plant("vectorized_gather_kernel", 710 * rank)
torch.nn.Embedding(9, 64).cuda(rank)(torch.tensor([1] * 31 + [8 + rank]).cuda(rank)).cpu()
"""


@pytest.mark.unforked
@pytest.mark.parametrize("flags", [[], ["--check"]])
def test_the_report_names_its_rank(machine, child_env, tmp_path, flags):
    (tmp_path / "train.py").write_text(TRAIN)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = child_env(2) | {"GLOO_SOCKET_IFNAME": "lo"}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
    launcher = f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} train.py"
    words = [sys.executable, "-m", "gpumagic", "run", *flags, *launcher.split()]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and ("BoundsError" in done.stderr) == bool(flags), done.stderr
    assert done.stderr.count("index 9 is outside the 9 rows") == 1, done.stderr
    assert f"on host {socket.gethostname()}, rank 1\n" in done.stderr, done.stderr
