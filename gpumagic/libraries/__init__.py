"""What gpumagic knows about each array library. Nothing here imports or starts one."""
