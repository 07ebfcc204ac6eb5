"""The folder that `gpumagic run` puts first on its children's PYTHONPATH."""
