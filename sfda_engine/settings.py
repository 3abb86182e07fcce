"""Typed settings, and their errors in the user's terms."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from sfda_engine.errors import InputError, unknown


class Settings(BaseModel):
    """Base of all settings: frozen, finite, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)

    def but(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return self.model_validate({**vars(self), **changes})


def checked_depth(value: object) -> object:
    if value in ("head", "all"):
        return value
    if str(value).isdecimal() and int(str(value)) > 0:
        return int(str(value))
    raise ValueError("give head, all, or how many of the backbone's last stages to train")


Depth = Annotated[Literal["head", "all"] | int, BeforeValidator(checked_depth)]


def validated[S: Settings](kind: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """`values` as `kind`, or an `InputError` that names the setting at fault."""
    prefix = f"{section}." if section else ""
    for key in values:
        if key not in kind.model_fields:
            raise unknown("setting", prefix + key, (prefix + name for name in kind.model_fields))
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else ""
        given = f" cannot be {values[key]!r}" if key in values else ""
        reason = first["msg"].removeprefix("Value error, ")
        subject = f"{prefix}{key}{given}" if key else section
        raise InputError(f"{subject}: {reason}." if subject else f"{reason}.") from None
