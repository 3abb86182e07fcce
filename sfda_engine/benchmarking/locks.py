"""One process at a time on each part of a benchmark's folder. A lock ends with its process."""

import hashlib
from pathlib import Path

from filelock import BaseFileLock, FileLock


def locked(out: Path, part: Path, wait: bool = True) -> BaseFileLock:
    """Unless it may `wait`, entering it raises `filelock.Timeout` while another holds it."""
    name = hashlib.sha256(ascii(part.relative_to(out).as_posix()).encode()).hexdigest()[:16]
    return FileLock(out / ".locks" / name, blocking=wait)
