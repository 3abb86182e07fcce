"""Reading users' text files, and writing ours so that a crash leaves no half of one."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sfda_engine.errors import InputError, first_line

PathLike = str | os.PathLike[str]

MODEL_FORMAT = "sfda-engine model"
RUN_FILES = (
    *("config.toml", "summary.json", "metrics.jsonl", "predictions.csv", "report.html"),
    *("resume.pt", "inputs.json", "probabilities.safetensors"),
)
_LONGEST_HEADER = 100_000_000
"""safetensors' own limit."""
_NOT_TEXT = {
    "an archive. Unpack it, and give its folder": ".zip .tar .gz .tgz .bz2 .xz .7z .rar .zst",
    "a spreadsheet. Save it as CSV": ".xlsx .xls .xlsm .ods .numbers",
    "a video. Save its frames as images": ".mp4 .mov .avi .mkv .webm",
    "in a format that is not read. Save it as CSV, images or an npz file": (
        ".npy .parquet .arrow .h5 .hdf5 .mat .pkl .pt .pth .tfrecord .pdf .docx"
    ),
}


def read_text(path: Path) -> str:
    for what, suffixes in _NOT_TEXT.items():
        if path.suffix.lower() in suffixes.split():
            raise InputError(f"{path} is {what}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


@contextmanager
def parsing(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Around code that takes a file apart, so that a damaged one gives a message."""
    kinds: tuple[type[Exception], ...] = (ValueError, LookupError, TypeError, AttributeError, *also)
    try:
        yield
    except kinds as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged: {cause}.") from None


def read_json(path: Path) -> Any:
    with parsing(path):
        return json.loads(read_text(path))


def is_model_file(path: Path) -> bool:
    """Whether we saved it. Only its header is read, so one that is cut short counts too."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length)) if length < _LONGEST_HEADER else {}
        return header["__metadata__"]["format"] == MODEL_FORMAT
    return False


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)  # A private file stays private.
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


@dataclass(frozen=True)
class Output:
    """A file that the user named, and the one check on writing it: made before any work, and again
    at the write. Not even `overwrite` replaces a part of a run, or one of the `inputs`."""

    path: Path
    overwrite: bool
    inputs: Iterable[Path] = ()

    def __post_init__(self) -> None:
        path = self.path
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give --out a file name.")
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent} to write {path.name} in.")
        if is_model_file(path):
            raise InputError(f"{path} is a run's own model. Give --out another name.")
        if path.name in RUN_FILES and is_run_folder(path.parent):
            raise InputError(f"{path} is one of a run's own files. Give --out another name.")
        if not path.exists():
            return
        if any(each.exists() and each.samefile(path) for each in self.inputs):
            raise InputError(f"{path} is one of the inputs. Give --out another name.")
        if not self.overwrite:
            raise InputError(f"{path} exists. Give --out another name, or add --overwrite.")

    def write(self, content: bytes | str) -> None:
        self.__post_init__()
        write_atomically(self.path, content)


def is_run_folder(path: Path) -> bool:
    """A config alone proves nothing: users copy and write those."""
    started = (path / "inputs.json").exists() or (path / "summary.json").exists()
    return started and (path / "config.toml").exists()


def short_paths(texts: Iterable[str]) -> dict[str, str]:
    """For a page that may be forwarded: each absolute path as its shortest distinct end."""
    paths = {text: Path(text).parts[1:] if Path(text).is_absolute() else () for text in texts}

    def shortened(text: str, parts: tuple[str, ...]) -> str:
        others = [each for each in paths.values() if each != parts]
        lengths = (n for n in range(1, len(parts)) if all(x[-n:] != parts[-n:] for x in others))
        return "/".join(parts[-next(lengths, len(parts)) :]) or text

    return {text: shortened(text, parts) for text, parts in paths.items()}


def cache_folder() -> Path:
    """The user's private folder for cached features and spilled images."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SFDA_CACHE") or base / "sfda-engine")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
