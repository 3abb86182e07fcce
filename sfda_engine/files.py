"""Reading users' text files, and writing ours so that a crash leaves no half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sfda_engine.errors import InputError

PathLike = str | os.PathLike[str]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


def check_new_file(path: Path, overwrite: bool) -> None:
    """Refuse, before any work, a destination that cannot be written or would lose a file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Give --out another name, or add --overwrite.")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent} to write {path.name} in.")


def cache_folder() -> Path:
    """The user's private folder for cached features and spilled images."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SFDA_CACHE") or base / "sfda-engine")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
