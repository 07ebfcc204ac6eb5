"""What version 0.1.0 pickled still loads."""

import pickle
from pathlib import Path

import gpumagic as gm


def test_errors_records_and_devices_load_whole():
    stored = pickle.loads(Path(__file__).with_name("stored-0.1.0.pickle").read_bytes())
    error, record = stored["error"], stored["record"]
    assert isinstance(error, gm.LaunchError) and isinstance(stored["usage"], ValueError)
    assert str(error) == str(record) and "epoch 3" in record.messages
    assert (record.device, record.stream, record.lines) == (gm.Device("cpu:1"), "loader", (4, 4))
    assert stored["device"] == gm.Device("cuda:1")
