"""Python imports this as it starts, in each child of `gpumagic run`. It may be any Python 3."""

import importlib
import os
import sys


def _start() -> None:
    folder, own = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != folder]
    try:
        importlib.import_module(__name__)  # the one that this hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)  # which the import system expects to find
        _watch()


def _watch() -> None:
    before = set(sys.modules)
    try:
        children = importlib.import_module("gpumagic.runtime.children")
    except ImportError as error:
        sys.stderr.write(f"gpumagic: {sys.executable} is not watched: {error}\n")
    else:
        children.start(before)


if __name__ == "sitecustomize":
    _start()
