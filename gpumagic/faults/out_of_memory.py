"""The report of running out of memory: who holds it, and the remedy that fits the largest."""

import re
import sys

from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.report import Evidence, Kind, Report
from ..core.sizes import size_text
from ..libraries import recognise
from ..libraries.torch.explaining import TRAINER_GATHERS
from ..memory import holders, listing, pools, whole_gpu
from ..memory.holders import Holder
from ..memory.labels import Label, Role
from ..memory.whole_gpu import Account
from ..session import session

_MOST_HOLDERS = 5
_LEAST_SHARE = 0.01  # of the largest holder's size, for a row of its own
_REQUEST = re.compile(r"allocat(?:e|ing) (\d[\d,.]*) ?(bytes|[KMGTP]iB)")
_ONE_STEP = "use a smaller batch, gradient checkpointing or bfloat16"
_ON_THE_CPU = "move each result to the CPU as you collect it, with .cpu() or .get()"
_FOR_A_ROLE = {
    Role.ACTIVATIONS: f"{_ONE_STEP}. If you are not training, use torch.no_grad()",
    Role.GRAPH: (
        "if that gathers many steps' results, keep loss.detach() or loss.item(), or evaluate under "
        f"torch.no_grad(). If it is one step's, {_ONE_STEP}"
    ),
    Role.PARAMETERS: "load the model in bfloat16, use a smaller one, or delete those not in use",
    Role.GRADIENTS: "train fewer parameters, or call zero_grad() when training has ended",
    Role.OPTIMIZER_STATE: "train fewer parameters, or use an optimizer with less state, like SGD",
    Role.GARBAGE: (
        "call gc.collect() after you drop a model or another large object. Python frees objects "
        "that refer to each other only when its collector runs"
    ),
    Role.FREED: (f"use a smaller batch. If that line collects results in a list, {_ON_THE_CPU}"),
    Role.LOCAL: f"use a smaller batch. If that is every batch's result, {_ON_THE_CPU}",
    Role.COLLECTION: _ON_THE_CPU,
}


def complete(report: Report, error: BaseException) -> None:
    """Gives the report its headline, the holders of the memory, and its remedies."""
    report.kind = Kind.OUT_OF_MEMORY
    if session.isolated:
        report.notes.append("the worker has its own copy of the cell's arrays.")
        return
    census = holders.census(session.namespace or vars(sys.modules["__main__"]), error)
    accounts = whole_gpu.accounts()
    requested = recognise.of(error).memory.requested(error) or _requested(str(error))
    gpu = _gpu_of(report.device, error, requested, accounts)
    account = None if gpu is None else accounts.get(gpu)
    found = _holders_on(census, gpu, error)

    rows = [(each.size, str(each.label)) for each in found]
    if gpu is not None and account is not None:
        report.headline = _headline(requested, gpu, account)
        report.evidence.append(Evidence(listing.account_of(census, gpu, account)))
        outside = listing.outside_the_pools(census, gpu, account)
        rows += [(size, name) for name, size in outside.items() if size > 0]
    rows.sort(key=lambda row: -row[0])
    report.memory = [row for row in rows[:_MOST_HOLDERS] if row[0] >= rows[0][0] * _LEAST_SHARE]

    if account is not None and requested > account.total:
        report.remedies = [
            f"that can never fit in {size_text(account.total)}. Check its shape, as for an "
            "unintended broadcast, or work on it in pieces"
        ]
    else:
        report.remedies = _remedies(error, found, requested, gpu, accounts)


def _gpu_of(
    device: Device | None, error: BaseException, requested: int, accounts: dict[int, Account]
) -> int | None:
    """Returns the GPU that is full. In doubt, it is the current one, or else the fullest."""
    if device is not None and device.type is DeviceType.CUDA and device.index is not None:
        return device.index
    suspects = [gpu for gpu in pools.gpus_of(error) if gpu in accounts]
    suspects = suspects or [gpu for gpu, each in accounts.items() if each.own] or list(accounts)
    too_full = [gpu for gpu in suspects if accounts[gpu].free < requested]
    if too_full and (current := backend_for(DeviceType.CUDA).get_device().ordinal) in too_full:
        return current
    return min(suspects, key=lambda gpu: accounts[gpu].free, default=None)


def _holders_on(census: holders.Census, gpu: int | None, error: BaseException) -> list[Holder]:
    """Returns the holders on a GPU, or on any, largest first."""
    found = [
        Holder(Label(Role.UNTRACED), size, on, False) for on, size in census.unexplained.items()
    ]
    library = recognise.of(error)
    for each in census.holders:
        # What is in a cache that was emptied first has been freed by the exception itself.
        if each.label == Label(Role.CACHE, library.name) and library.memory.has_emptied_cache(
            error
        ):
            each = each._replace(label=Label(Role.FREED))
        found.append(each)
    return sorted((each for each in found if gpu in (None, each.device)), key=lambda h: -h.size)


def _requested(message: str) -> int:
    """Returns the bytes that a library's message says it asked for, or 0."""
    if (found := _REQUEST.search(message)) is None:
        return 0
    return int(float(found[1].replace(",", "")) * 1024 ** "bKMGTP".index(found[2][0]))


def _headline(requested: int, gpu: int, account: Account) -> str:
    free, total = size_text(account.free), size_text(account.total)
    if free.split()[1] == total.split()[1]:
        free = free.split()[0]
    what = f"cannot allocate {size_text(requested)}" if requested else "out of memory"
    return f"{what} on cuda:{gpu}, where {free} of {total} are free"


def _remedies(
    error: BaseException,
    found: list[Holder],
    requested: int,
    gpu: int | None,
    accounts: dict[int, Account],
) -> list[str]:
    pooled, account = sum(each.size for each in found), None if gpu is None else accounts.get(gpu)
    remedies = list(filter(None, [recognise.of(error).memory.limit_reached(error)]))
    if gpu is not None and account is not None and not remedies:
        remedies = _beyond_the_pools(pooled, gpu, accounts)
    if "RESOURCE_EXHAUSTED" in str(error):  # JAX itself has run out, within its share
        remedies = [each for each in remedies if each != whole_gpu.JAX_SWITCH]
        remedies.append(whole_gpu.JAX_SHARE)
    if not remedies or account is None or pooled > account.total / 10:
        remedies += _for_holder(_most_to_blame(found, requested))

    releasable = [each for each in found if each.releasable]
    # A retry can use these bytes as it is, or else would only take them again.
    is_no_gain = (Role.FREED, Role.GARBAGE)
    if session.shell is not None and any(each.label.role not in is_no_gain for each in releasable):
        size = size_text(sum(each.size for each in releasable))
        remedies.append(f"%gpu free releases the {size} that no variable holds")
    return remedies


def _most_to_blame(found: list[Holder], requested: int) -> Label:
    """Returns the largest holder that the user can do something about."""
    if 0 < requested <= sum(each.size for each in found if each.label.role is Role.GARBAGE):
        return Label(Role.GARBAGE)
    for label, _, _, releasable, _ in found:
        if label.role is not Role.WORKSPACE and not (releasable and label.role is Role.PINNED):
            return label
    return Label(Role.UNTRACED)


def _for_holder(label: Label) -> list[str]:
    if label.is_older:
        return []  # `%gpu free` is all that it takes
    if label.pinned_by is not None:
        release = "run %gpu free" if session.shell is not None else "empty the pool's cache"
        return [f"a block goes back only when it is empty. Delete {label.pinned_by}, and {release}"]
    if label.function == "evaluation_loop" and label.role in (Role.COLLECTION, Role.LOCAL):
        return [TRAINER_GATHERS]
    general = "use a smaller batch, or delete arrays that are no longer needed"
    return [_FOR_A_ROLE.get(label.role, general)]


def _beyond_the_pools(pooled: int, gpu: int, accounts: dict[int, Account]) -> list[str]:
    account, half = accounts[gpu], accounts[gpu].total / 2
    if account.own is not None and account.used - account.own > half:
        return [f"other processes hold most of cuda:{gpu}; {_elsewhere(gpu, accounts)}"]
    if whole_gpu.jax_preallocates() and pooled < half:
        return [whole_gpu.JAX_SWITCH]
    if account.own is None and account.used - pooled > half:
        return [f"CuPy and PyTorch hold little of cuda:{gpu}; {_elsewhere(gpu, accounts)}"]
    return []


def _elsewhere(full: int, accounts: dict[int, Account]) -> str:
    best = max(accounts, key=lambda gpu: accounts[gpu].free)
    if best != full and accounts[best].free > accounts[full].free + (accounts[full].own or 0):
        use = f"Use %device {best}, and make your arrays again there"
        if session.shell is None:
            use = f"Use gpumagic run --device {best}"
        return (
            f"cuda:{best} has {size_text(accounts[best].free)} free. {use}, "
            f'with "cuda" in place of any "cuda:{full}"'
        )
    return f"{'gpumagic status' if session.shell is None else '%gpu'} shows who is there"
