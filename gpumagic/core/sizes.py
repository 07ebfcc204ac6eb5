"""Numbers of bytes: in words, and the limit that all GPUs share."""

_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))

MOST_STATIC_SHARED = 48 * 1024  # bytes that a kernel may declare. More must be dynamic


def size_text(size: int, of: int | None = None) -> str:
    """Returns a size as text, such as `1.5 GiB`, or with a total, `0.2 / 16.0 GiB`."""
    sizes = [size] if of is None else [size, of]
    unit, step = next(((unit, step) for unit, step in _UNITS if sizes[-1] >= step), ("B", 1))
    return " / ".join(f"{each / step:.{step > 1:d}f}" for each in sizes) + f" {unit}"
