"""What an open panel costs a real kernel that watches 8 GPUs, on the simulator."""

from collections.abc import Iterator

from harness import simulator_environment

from notebook import extension_loaded

GPUS = 8
SECONDS = 10
# Every reading, and 20 processes on each GPU, change at every poll: the panel's worst case.
# They leave room for a context, or the cells would run out of memory.
SETUP = """
import json, random, time
import testbed
from gpumagic.backends.cuda import nvml

in_nvml, sizes, read = [], [], nvml.read

def timed_read(card):
    start = time.thread_time()
    gpu = testbed.machine.gpus[card.index]
    gpu.utilization, gpu.used = random.randrange(100), random.randrange(gpu.total // 2)
    gpu.others = {5**10 + n: random.randrange(2**28) for n in range(20)}
    reading = read(card)
    in_nvml.append(time.thread_time() - start)
    return reading

def timed_list(*args, processes=nvml.processes):
    start = time.thread_time()
    listed = processes(*args)
    in_nvml.append(time.thread_time() - start)
    return listed

nvml.read, nvml.processes = timed_read, timed_list
panel = gpumagic.Dashboard()
send = panel.comm.send

def counted_send(data, **more):
    sizes.append(len(json.dumps(data)))
    send(data, **more)

panel.comm.send = counted_send

def share_of_a_core(seconds):
    in_nvml.clear()
    start = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - start - sum(in_nvml)) / seconds
"""


def measure() -> Iterator[str]:
    with extension_loaded(simulator_environment(GPUS), SETUP) as notebook:
        for number in range(200):  # fills the timeline
            notebook.run(f"%%device {number % GPUS} --stream work\npass")
        notebook.run(f"%%device 0 --stream work\nshare = share_of_a_core({SECONDS})")
        share, sizes = notebook.eval("share, sizes")
    where = f"Panel, {GPUS} GPUs on the simulator"
    yield f"{where}: {share:.2%} of a core apart from NVML's own time; goal: under 1%"
    yield f"{where}: the largest update is {max(sizes) / 1000:.2f} kB; goal: under 5 kB"
