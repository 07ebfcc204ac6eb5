"""Runs the doctor's command."""

import subprocess
import sys

NUMBA = {"numba-cuda": "0.30.4"}


def doctor(env, *flags):
    command = [sys.executable, "-m", "gpumagic", "doctor", *flags]
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert "Traceback" not in child.stderr, child.stderr
    return child.returncode, " ".join(child.stdout.split())
