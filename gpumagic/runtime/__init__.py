"""The Python API: guarded blocks, named streams and checked launches."""
