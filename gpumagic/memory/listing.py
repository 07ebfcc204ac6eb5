"""A census in words."""

import re

from ..core.sizes import size_text
from ..libraries import recognise
from ..session import session
from . import whole_gpu
from .holders import FEW, GARBAGE, GRAPH, OLDER, PINNED, WORKSPACE, Census, Holder

_MOST_ROWS = 25
_MOST_IN_A_REPORT = 5
_TEMPORARIES = "the failed call's temporaries"
_UNTRACED = "not traced to a variable"
# By the words in the library's own message.
_LIMITS = {
    "limit set to": "CuPy's pool has a limit: raise it with its set_limit()",
    "iB allowed;": "PyTorch has a limit: raise it with set_per_process_memory_fraction()",
}


def table(found: Census) -> str:
    accounts = whole_gpu.accounts()
    whole = [_whole(found, gpu, each) for gpu, each in accounts.items() if each.used]
    whole += [f"{whole_gpu.JAX_SWITCH}."] * whole_gpu.jax_preallocates()
    if not found.holders and not found.unexplained:
        return "\n".join(["No CuPy or PyTorch array holds GPU memory in this notebook.", *whole])
    lines = [
        f"{size_text(h.size):>10}  cuda:{h.device}  {h.name}{_remark(h)}"
        for h in found.holders[:_MOST_ROWS]
    ]
    if rest := found.holders[_MOST_ROWS:]:
        lines.append(f"{size_text(sum(h.size for h in rest)):>10}  in {len(rest)} smaller holders")
    for device, size in sorted(found.unexplained.items()):
        why = f"{_UNTRACED}: a module, a library or running work"
        lines.append(f"{size_text(size):>10}  cuda:{device}  {why}")
    if not found.complete:
        lines.append("The namespace is large, so the search stopped early.")
    if releasable := sum(holder.size for holder in found.holders if holder.releasable):
        lines.append(f"%gpu free releases the {size_text(releasable)} that no variable holds.")
    return "\n".join([*lines, *whole])


def _remark(holder: Holder) -> str:
    return "  (at least)" * holder.name.startswith(GRAPH) + "  (no variable)" * holder.releasable


def _whole(found: Census, gpu: int, account: whole_gpu.Account) -> str:
    """One line that accounts for all of a GPU."""
    holders = [holder for holder in found.holders if holder.device == gpu]
    parts = {"variables": sum(holder.size for holder in holders if holder.is_variable)}
    pooled = sum(holder.size for holder in holders) + found.unexplained.get(gpu, 0)
    parts["held unseen"] = pooled - parts["variables"]
    if account.own is None:
        parts["the rest of this process, and others"] = account.used - pooled
    else:
        parts["the rest of this process"] = (account.own or 0) - pooled
        parts["other processes"] = account.used - (account.own or 0)
    listed = [f"{name} {size_text(size)}" for name, size in parts.items() if size > 0]
    return f"cuda:{gpu} has {size_text(account.total)}: " + "; ".join(
        [*listed, f"free {size_text(account.free)}"]
    )


def _sized(holder: Holder) -> str:
    return f"{holder.name}{', at least' * holder.name.startswith(GRAPH)} {size_text(holder.size)}"


def notes(found: Census, device: int | None, error: BaseException) -> list[str]:
    """Returns an out-of-memory report's notes: the account, the holders, and help that fits."""
    accounts, message = whole_gpu.accounts(), str(error)
    if device is None and accounts:  # the library did not say, so the fullest in use
        in_use = [gpu for gpu, each in accounts.items() if each.own] or list(accounts)
        device = min(in_use, key=lambda gpu: accounts[gpu].free)
    # What is in a cache that was emptied first has been freed by the exception itself.
    library = recognise.of(error)
    cache = f"{library.name}'s cache" if library.has_emptied_cache(error) else None
    holders = [
        holder._replace(name=_TEMPORARIES) if holder.name == cache else holder
        for holder in found.holders
        if device in (None, holder.device)
    ]
    holders += [
        Holder(_UNTRACED, size, gpu, False)
        for gpu, size in found.unexplained.items()
        if device in (None, gpu)
    ]
    holders.sort(key=lambda holder: -holder.size)
    account = accounts.get(device) if device is not None else None
    lines = [f"note: {_whole(found, device or 0, account)}"] if account else []
    if holders:
        listed = "; ".join(map(_sized, holders[:_MOST_IN_A_REPORT]))
        lines.append(f"note: the largest holders: {listed}")
    if account and (asked := library.requested(error) or _requested(message)) > account.total:
        return [
            *lines,
            f"help: one request is for {size_text(asked)}, which can never fit in the "
            f"{size_text(account.total)} of cuda:{device}. Check its shape, as for an unintended "
            "broadcast, or work on it in pieces",
        ]
    advice = [text for words, text in _LIMITS.items() if words in message]
    if not advice and account and device is not None:
        advice = _beyond_the_pools(sum(holder.size for holder in holders), device, accounts)
    if "RESOURCE_EXHAUSTED" in message:  # JAX itself has run out, and took no more than its share
        advice = [each for each in advice if each != whole_gpu.JAX_SWITCH] + [whole_gpu.JAX_SHARE]
    if not (advice and account) or sum(h.size for h in holders) > account.total / 10:
        named = (h.name for h in holders if not (h.releasable and h.name.startswith(PINNED)))
        largest = next((name for name in named if name != WORKSPACE), "")
        # Any garbage that was larger than the request is reason enough.
        garbage = sum(each.size for each in holders if each.name == GARBAGE)
        advice += _for_the_largest(GARBAGE if 0 < _requested(message) <= garbage else largest)
    releasable = sum(holder.size for holder in holders if holder.releasable)
    is_free_already = (_TEMPORARIES, GARBAGE)  # a retry can use those bytes as it is
    would_help = any(h.releasable and h.name not in is_free_already for h in holders)
    if would_help and session.shell is not None:
        advice.append(f"%gpu free releases the {size_text(releasable)} that no variable holds")
    return [*lines, *(f"help: {each}" for each in advice)]


def _requested(message: str) -> int:
    """Returns the bytes that a library's message says it asked for, or 0."""
    found = re.search(r"allocat(?:e|ing) (\d[\d,.]*) ?(bytes|[KMGTP]iB)", message)
    return (
        int(float(found[1].replace(",", "")) * 1024 ** "bKMGTP".index(found[2][0])) if found else 0
    )


def _beyond_the_pools(pooled: int, gpu: int, accounts: dict[int, whole_gpu.Account]) -> list[str]:
    account, half = accounts[gpu], accounts[gpu].total / 2
    if account.own is not None and account.used - account.own > half:
        return [f"other processes hold most of cuda:{gpu}; {_elsewhere(gpu, accounts)}"]
    if whole_gpu.jax_preallocates() and pooled < half:
        return [whole_gpu.JAX_SWITCH]
    if account.own is None and account.used - pooled > half:
        return [f"CuPy and PyTorch hold little of cuda:{gpu}; {_elsewhere(gpu, accounts)}"]
    return []


def _for_the_largest(name: str) -> list[str]:
    if name.endswith(OLDER):
        return []  # `%gpu free` is all that it takes
    if name == GARBAGE:
        return [
            "call gc.collect() after you drop a model or another large object. Python frees "
            "objects that refer to each other only when its collector runs"
        ]
    if name.startswith(GRAPH):
        return [
            "if that gathers many steps' results, keep loss.detach() or loss.item(), or evaluate "
            "under torch.no_grad(). If it is one step's, use fewer samples"
        ]
    if name.startswith(PINNED):
        pin = name.removeprefix(PINNED)
        release = "run %gpu free" if session.shell is not None else "empty the pool's cache"
        return [f"a block goes back only when it is empty. Delete {pin}, and {release}"]
    if " in evaluation_loop (" in name:
        return [
            "transformers' Trainer gathers every batch's result on the GPU. Give it "
            "TrainingArguments(eval_accumulation_steps=1), or preprocess_logits_for_metrics"
        ]
    gather = "move each to the CPU as it is made, or keep only what you need of it"
    if name == _TEMPORARIES:
        return [
            f"if that call gathers results, as in a comprehension, {gather}. "
            "If not, use a smaller batch"
        ]
    if local := re.fullmatch(r"([\w.]+(?: in \S+)?) \((?:([\d,]+) arrays|shape .*)\)", name):
        if local[2] and int(local[2].replace(",", "")) > FEW:
            return [f"{local[1]} gathers arrays on the GPU: {gather}"]
        return [
            f"if {local[1]} gathers every batch's result, {gather}. If it is one batch's, use a "
            "smaller batch"
        ]
    return ["use a smaller batch, or delete arrays that are no longer needed"]


def _elsewhere(full: int, accounts: dict[int, whole_gpu.Account]) -> str:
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
