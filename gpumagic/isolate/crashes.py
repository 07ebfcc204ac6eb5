"""The report for a worker that died without a word, from its exit status and Python's dump."""

import re
import signal

from ..core.device import Device
from ..core.errors import LaunchError
from ..core.report import Blame, Kind, Report
from ..faults import building
from ..faults.locating import Verdict
from ..marks.sites import Site
from . import reports

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_CELL = ("<module>", "<cell")  # the second in older IPython
_MOST_LINES = 8
_KILLED = -9  # by SIGKILL, which Windows has no name for


def error_for(
    status: int, stderr: str, site: Site, device: Device, since: int | None
) -> LaunchError:
    how = f"exited with status {status}"
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        how = f"was ended by {names.get(-status, f'signal {-status}')}"
    report, blame = Report(Kind.OTHER, f"the isolated worker {how}"), Blame()

    _, dumped, dump = stderr.partition("Current thread")
    frames = _FRAME.findall(dump.partition("\n\n")[0])
    if frames and not frames[0][2].startswith(_CELL):
        blame.clues.append(f"in {frames[0][2]}(), line {frames[0][1]}")
    own = [n for file, n, name in frames if "ipython-input" in file and name.startswith(_CELL)]
    if own:
        site = site._replace(lines=(int(own[0]), int(own[0])))
    blame.clues.append(f"while running {site.describe()}")
    if not dumped and stderr.strip():
        last = stderr.strip().splitlines()[-_MOST_LINES:]
        report.notes.append("it wrote:\n" + "\n".join(f"    {line}" for line in last))
    if status == _KILLED:
        report.remedies.append("the system may have run out of host memory")

    error = LaunchError(report.headline)
    reports.adopt(error, building.complete(report, Verdict(blame, site, device)), since)
    return error
