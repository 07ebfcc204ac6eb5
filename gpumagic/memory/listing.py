"""A census in words."""

from ..core.sizes import size_text
from .holders import Census

_MOST_ROWS = 25
_MOST_IN_A_REPORT = 5


def table(found: Census) -> str:
    if not found.holders and not found.unexplained:
        return "No CuPy or PyTorch array holds GPU memory in this notebook."
    rows = [
        (h.size, h.device, f"{h.name}  (no variable)" if h.releasable else h.name)
        for h in found.holders[:_MOST_ROWS]
    ]
    lines = [f"{size_text(size):>10}  cuda:{device}  {name}" for size, device, name in rows]
    if rest := found.holders[_MOST_ROWS:]:
        lines.append(f"{size_text(sum(h.size for h in rest)):>10}  in {len(rest)} smaller holders")
    for device, size in sorted(found.unexplained.items()):
        why = "not traced to a variable: a module, an autograd graph or running work"
        lines.append(f"{size_text(size):>10}  cuda:{device}  {why}")
    if not found.complete:
        lines.append("The namespace is large, so the search stopped early.")
    if releasable := sum(holder.size for holder in found.holders if holder.releasable):
        lines.append(f"%gpu free releases the {size_text(releasable)} that no variable holds.")
    return "\n".join(lines)


def notes(found: Census, device: int | None) -> list[str]:
    """For an out-of-memory report."""
    holders = [holder for holder in found.holders if device in (None, holder.device)]
    listed = "; ".join(f"{h.name} {size_text(h.size)}" for h in holders[:_MOST_IN_A_REPORT])
    help_line = "help: %gpu free releases what no variable holds, and %gpu memory lists the rest"
    return [f"note: the largest holders: {listed}", help_line] if listed else [help_line]
