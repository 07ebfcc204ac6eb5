"""Packs a run's samples into one file."""

import tarfile
import zlib
from pathlib import Path

# Small enough to attach to a message. Only a core dump can come near it.
MOST_BYTES = 15_000_000


def pack(samples: Path, archive: Path, most_bytes: int = MOST_BYTES) -> list[str]:
    """Writes the archive anew, smallest file first. Returns the names that it had no room for."""
    files = [path for path in samples.rglob("*") if path.is_file()]
    left_out = []
    with tarfile.open(archive, "w:gz", compresslevel=6) as packed:
        for path in sorted(files, key=lambda path: path.stat().st_size):
            if (size := len(zlib.compress(path.read_bytes()))) > most_bytes:
                left_out.append(path.name)
                continue
            most_bytes -= size
            packed.add(path, path.relative_to(samples.parent))
    return left_out
