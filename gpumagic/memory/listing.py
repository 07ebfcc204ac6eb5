"""The table that `%gpu memory` prints."""

from ..core.sizes import size_text
from . import whole_gpu
from .holders import Census, Holder
from .labels import Role

_MOST_ROWS = 25


def table(found: Census) -> str:
    accounts = whole_gpu.accounts()
    whole = [account_of(found, gpu, each) for gpu, each in accounts.items() if each.used]
    if whole_gpu.jax_preallocates():
        whole.append(f"{whole_gpu.JAX_SWITCH}.")
    if not found.holders and not found.unexplained:
        return "\n".join(["No CuPy or PyTorch array holds GPU memory in this notebook.", *whole])
    lines = list(map(_row, found.holders[:_MOST_ROWS]))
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


def _row(holder: Holder) -> str:
    row = f"{size_text(holder.size):>10}  cuda:{holder.device}  {holder.label}"
    if holder.label.role is Role.GRAPH:
        row += "  (at least)"
    return f"{row}  (no variable)" if holder.releasable else row


def outside_the_pools(found: Census, gpu: int, account: whole_gpu.Account) -> dict[str, int]:
    """Returns the used bytes of a GPU that are in neither CuPy's pool nor PyTorch's, by holder."""
    pooled = sum(each.size for each in found.holders if each.device == gpu)
    pooled += found.unexplained.get(gpu, 0)
    if account.own is None:
        return {"the rest of this process, and others": account.used - pooled}
    return {
        "the rest of this process": account.own - pooled,
        "other processes": account.used - account.own,
    }


def account_of(found: Census, gpu: int, account: whole_gpu.Account) -> str:
    """Returns one line that accounts for all of a GPU's memory."""
    holders = [holder for holder in found.holders if holder.device == gpu]
    parts = {
        "variables": sum(each.size for each in holders if each.is_variable),
        "the rest of the libraries' pools": found.unexplained.get(gpu, 0)
        + sum(each.size for each in holders if not each.is_variable),
        **outside_the_pools(found, gpu, account),
    }
    listed = [f"{name} {size_text(size)}" for name, size in parts.items() if size > 0]
    listed.append(f"free {size_text(account.free)}")
    return f"cuda:{gpu} has {size_text(account.total)}: {'; '.join(listed)}"
