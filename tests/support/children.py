"""Runs a program in a fresh interpreter, for what depends on the order of imports."""

import subprocess
import sys
import textwrap


def run_python(program, env, check=True):
    child = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env=env,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert not check or child.returncode == 0, child.stdout + child.stderr
    return child
