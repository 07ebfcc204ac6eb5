"""Ranks that launchers hand out. Engines' ranks are in test_cluster.py."""

import socket

import pytest

from gpumagic.core import ranks
from gpumagic.core.errors import UsageError
from gpumagic.core.ranks import host_and_rank
from gpumagic.runtime.placement import local_rank


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ranks.VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "name", ["LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]
)
def test_a_launchers_rank_is_taken_and_kept(monkeypatch, name):
    monkeypatch.setenv(name, "3")
    assert local_rank() == 3
    monkeypatch.setenv(name, "1")
    assert local_rank() == 3
    assert host_and_rank() == f"on host {socket.gethostname()}, rank 3"


@pytest.mark.parametrize("inner", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"])
def test_a_launcher_inside_a_slurm_job_overrides_the_inherited_rank(monkeypatch, inner):
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv(inner, "2")
    assert local_rank() == 2


def test_a_process_that_is_no_worker_is_told_what_to_type(monkeypatch):
    assert host_and_rank() is None
    with pytest.raises(UsageError, match="Put %%px above %%device local"):
        local_rank()
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert local_rank() == 1


@pytest.mark.parametrize("value", ["-1", "one", "1.5"])
def test_a_bad_rank_is_refused_but_corrupts_no_report(monkeypatch, value):
    monkeypatch.setenv("LOCAL_RANK", value)
    with pytest.raises(UsageError, match=f"LOCAL_RANK is '{value}'"):
        local_rank()
    assert host_and_rank() == f"on host {socket.gethostname()}"
