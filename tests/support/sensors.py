"""Readings for the simulator, which has no sensors, that follow the streams' work."""

import time

import testbed
from gpumagic.marks.stream_marks import all_marks


def imitate():
    while True:
        busy = [marks.device.index for marks in all_marks() if marks.queued()]
        for index, gpu in enumerate(testbed.machine.gpus):
            goal = min(busy.count(index) * 88, 98)
            gpu.utilization += int((goal - gpu.utilization) * 0.4)
            gpu.temperature += round((36 + goal * 0.45 - gpu.temperature) * 0.1)
            gpu.power = 70_000 + gpu.utilization * 5_000
        time.sleep(0.2)
