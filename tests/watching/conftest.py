"""The fixture that runs Python in a temporary folder."""

import subprocess
import sys

import pytest


@pytest.fixture
def command(child_env, tmp_path):
    def run(*words, gpus=2, **options):
        return subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env=child_env(gpus),
            capture_output=True,
            text=True,
            **options,
        )

    return run
