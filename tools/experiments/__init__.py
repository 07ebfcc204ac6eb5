"""The parts of tools/hardware.py, one subject to a file.

A *part* is a generator of the report's Markdown. It starts no CUDA itself, and leaves that to its
*trials*: generators of plain values, each run in a fresh process by `processes.fresh`.

Importing these modules, but for `models`, needs only the standard library. They use no more of
gpumagic than its public names and its magics.
"""
