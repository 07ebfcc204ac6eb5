"""A census in words."""

from ..core.sizes import size_text
from . import whole_gpu
from .holders import GRAPH, PINNED, Census, Holder

_MOST_ROWS = 25
_MOST_IN_A_REPORT = 5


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
        why = "not traced to a variable: a module, a library or running work"
        lines.append(f"{size_text(size):>10}  cuda:{device}  {why}")
    if not found.complete:
        lines.append("The namespace is large, so the search stopped early.")
    if releasable := sum(holder.size for holder in found.holders if holder.releasable):
        lines.append(f"%gpu free releases the {size_text(releasable)} that no variable holds.")
    return "\n".join([*lines, *whole])


def _remark(holder: Holder) -> str:
    if holder.releasable:
        return "  (no variable)"
    return "  (at least)" if holder.name.startswith(GRAPH) else ""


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


def notes(found: Census, device: int | None) -> list[str]:
    """For an out-of-memory report: the account, the holders, and the help that fits them."""
    accounts = whole_gpu.accounts()
    if device is None and accounts:  # the library did not say, so the fullest in use
        in_use = [gpu for gpu, each in accounts.items() if each.own] or list(accounts)
        device = min(in_use, key=lambda gpu: accounts[gpu].free)
    holders = [holder for holder in found.holders if device in (None, holder.device)]
    account = accounts.get(device) if device is not None else None
    lines = [f"note: {_whole(found, device or 0, account)}"] if account else []
    if holders:
        listed = "; ".join(map(_sized, holders[:_MOST_IN_A_REPORT]))
        lines.append(f"note: the largest holders: {listed}")
    return [*lines, *(f"help: {each}" for each in _help(holders, device, accounts))]


def _help(
    holders: list[Holder], gpu: int | None, accounts: dict[int, whole_gpu.Account]
) -> list[str]:
    if gpu is not None and gpu in accounts:
        account, pooled = accounts[gpu], sum(holder.size for holder in holders)
        if account.used - (pooled if account.own is None else account.own) > account.total / 2:
            if account.own is not None:
                return [f"other processes have filled cuda:{gpu}; {_elsewhere(gpu, accounts)}"]
            if not whole_gpu.jax_preallocates():
                return [f"CuPy and PyTorch hold little of cuda:{gpu}; {_elsewhere(gpu, accounts)}"]
        if whole_gpu.jax_preallocates() and pooled < account.total / 2:
            return [whole_gpu.JAX_SWITCH]
    largest = holders[0].name if holders else ""
    if largest.startswith(GRAPH):
        return ["to keep a value without its graph, add up loss.detach() or loss.item()"]
    if largest.startswith(PINNED):
        name = largest.removeprefix(PINNED)
        return [f"a block goes back only when it is empty. Delete {name}, and run %gpu free"]
    lines = ["use a smaller batch, or delete arrays that are no longer needed"]
    if releasable := sum(holder.size for holder in holders if holder.releasable):
        lines.append(f"%gpu free releases the {size_text(releasable)} that no variable holds")
    return lines


def _elsewhere(full: int, accounts: dict[int, whole_gpu.Account]) -> str:
    best = max(accounts, key=lambda gpu: accounts[gpu].free)
    if best != full and accounts[best].free > accounts[full].free + (accounts[full].own or 0):
        return f"cuda:{best} has {size_text(accounts[best].free)} free: use %device {best}"
    return "%gpu shows who is there"
