"""The checks around a watched call, and what becomes of a problem that they find."""

import contextlib
import sys
from types import FrameType

from ..backends.cuda import driver
from ..checks import explaining, launches, tensors
from ..checks.bands import Bands
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import LaunchError
from ..core.notices import say_once
from ..core.stream import Stream
from ..faults import evidence, narration
from ..libraries import cupy_kernels
from ..libraries.seams import Launch, Operands
from ..marks import stacks, stream_marks
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks
from ..session import session

_MOST_NAMES = 6


def check(
    made: Launch | Operands,
    site: Site,
    marks: StreamMarks,
    stream: Stream,
    caller: FrameType | None,
    explicit: bool,
) -> Bands | None:
    """Raises LaunchError for a call that would go wrong. Read the bands after it."""
    try:
        if isinstance(made, Operands):
            _check_operation(made, stream, caller)
            return None
        if not (explicit and made.raw):  # launch() checks those in any case
            launches.refuse_if_wrong(made, stream.device)
        return None if _is_capturing(stream) else Bands(made, stream)
    except Exception as error:
        stream_marks.note_raised(error, site, marks)
        raise


def _is_capturing(stream: Stream) -> bool:
    try:
        return bool(stream.handle) and driver.capturing(stream.handle)
    except LaunchError:  # a new thread has no context yet, and binding one is slower
        return backend_for(DeviceType.CUDA).is_capturing(stream)


def _check_operation(operands: Operands, stream: Stream, caller: FrameType | None) -> None:
    torch = sys.modules["torch"]
    if caller is None or caller.f_code.co_name in stacks.WAITS:
        return  # autograd's own, with the indices of the forward pass
    if torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled():
        return  # a checkpoint's forward pass, again
    with torch._C.DisableTorchFunction():
        if not (ranges := tensors.ranges_of(operands)) or _is_capturing(stream):
            return
        with driver.relaxed():
            found = tensors.first_violation(ranges)
        if found:
            raise explaining.error_of(found, operands, caller)


def first_launch(made: Launch | Operands, stream: Stream, frame: FrameType | None) -> None:
    """Without --check, a problem is a notice. The launch itself raises what stops the check."""
    assert isinstance(made, Launch) and frame is not None
    with contextlib.suppress(Exception):
        if (found := launches.problem(made, stream.device)) and not found.is_limit:
            evidence.misfits[made.name] = found.what
            place = narration.frame_of(frame.f_code, frame.f_lineno)
            say_once(
                (place.file, place.line, found.what),
                f"{narration.line_of(place)}\n  kernel {made.name}: {found.what}. {found.fix} "
                "It is launched all the same; --check refuses it.",
            )


def explain_refusal(error: BaseException, made: Launch | Operands | None) -> None:
    """Finds the limit that made the driver refuse a launch, for the error's report."""
    with contextlib.suppress(Exception):
        device = backend_for(DeviceType.CUDA).get_device()
        if isinstance(made, Launch) and (found := launches.problem(made, device)):
            evidence.limits[error] = f"{found.what}. {found.fix}"


def name_unwatched_kernels() -> None:
    variables = list(session.namespace.items()) if "cupy" in sys.modules else []
    names = [n for n, value in variables if cupy_kernels.is_unwatched(value) and n[:1] != "_"]
    if names:
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        say_once(
            ("unwatched", *names),
            f"--check cannot see direct calls of {listed}. Make each such kernel again now that "
            "gpumagic is loaded, as cupy.RawKernel(...), or call it through gpumagic.launch().",
        )
