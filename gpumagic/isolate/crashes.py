"""The report for a worker that died without a word, from its exit status and Python's dump."""

import re
import signal

from ..core.device import Device
from ..core.errors import LaunchError
from ..faults import report
from ..faults.advice import ISOLATED
from ..faults.blame import Finding
from ..faults.history import ErrorRecord
from ..marks.sites import Site

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_CELL = ("<module>", "<cell")  # the second in older IPython
_MOST_LINES = 8
_KILLED = -9  # by SIGKILL, which Windows has no name for


def error_for(status: int, stderr: str, site: Site, device: Device) -> LaunchError:
    how = f"exited with status {status}"
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        how = f"was ended by {names.get(-status, f'signal {-status}')}"
    error = LaunchError(f"the isolated worker {how}")
    finding = Finding(site=site, device=device)
    _, dumped, dump = stderr.partition("Current thread")
    frames = _FRAME.findall(dump.partition("\n\n")[0])
    if frames and not frames[0][2].startswith(_CELL):
        finding.messages.append(f"in {frames[0][2]}(), line {frames[0][1]}")
    own = [n for file, n, name in frames if "ipython-input" in file and name.startswith(_CELL)]
    if own:
        finding.site = site = site._replace(lines=(int(own[0]), int(own[0])))
    finding.messages.append(f"while running {site.describe()}")
    if not dumped and stderr.strip():
        last = stderr.strip().splitlines()[-_MOST_LINES:]
        finding.notes.append("note: it wrote:\n" + "\n".join(f"    {line}" for line in last))
    if status == _KILLED:
        finding.notes.append("help: the system may have run out of host memory")
    notes = sorted([*finding.notes, ISOLATED], key=lambda line: line.startswith("help:"))
    messages = [*error.messages, *finding.messages, *report.location(device, None)]
    report.adopt(
        error, ErrorRecord(messages, notes, device=device, cell=site.cell, lines=site.lines)
    )
    return error
