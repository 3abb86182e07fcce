from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sfda_engine import InputError, Settings, Stage, hookimpl


class TensorBoard:
    def __init__(self, settings: Settings) -> None:
        if not find_spec("tensorboard"):
            raise InputError(
                "--plugin tensorboard needs its extra. In a clone: pip install '.[tensorboard]'"
            )

    @hookimpl
    def stages(self) -> list[Stage]:
        return []

    @hookimpl
    def log(self, record: Mapping[str, Any], folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(folder / "tensorboard") as writer:
            for name, value in {**record["losses"], **record}.items():
                if isinstance(value, float):
                    writer.add_scalar(f"{record['stage']}/{name}", value, record["epoch"])
