"""How a training setting describes itself: what a change of it does to a run, and which engines honour it.

A setting is declared with `identity`, `extent` or `operational` in place of pydantic's `Field`. One that is
declared with a plain `Field` gets the safest reading: it is identity, and only the torch engine honours it.
"""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

Family = Literal["torch", "megatron", "nemo", "trl", "script"]
"""Each engine belongs to one family. NeMo's has nemo2 and nemo1."""
TORCH: tuple[Family, ...] = ("torch",)
MEGATRON: tuple[Family, ...] = ("megatron",)
NVIDIA: tuple[Family, ...] = ("megatron", "nemo")
SCRIPT: tuple[Family, ...] = ("script",)
TRL: tuple[Family, ...] = ("trl",)
ON_TRANSFORMERS = TORCH + TRL
BUILT_IN = ON_TRANSFORMERS + NVIDIA
NOT_NEMO = ON_TRANSFORMERS + MEGATRON
ALL = BUILT_IN + SCRIPT


class Role(Enum):
    IDENTITY = "It decides what is learnt, so a run that has begun refuses a change."
    EXTENT = "It decides how far training goes. A change makes a finished run train on."
    OPERATIONAL = "It is free to change from one job to the next."


@dataclass(frozen=True)
class Declaration:
    role: Role = Role.IDENTITY
    engines: tuple[Family, ...] = TORCH
    inherited: bool = True
    """A fork that doesn't set it takes its parent's."""


def _declare(
    role: Role, default: Any, engines: tuple[Family, ...], inherited: bool = True, **options: Any
) -> Any:
    field = Field(default, **options)
    field.metadata.append(Declaration(role, engines, inherited))
    return field


identity = partial(_declare, Role.IDENTITY)
extent = partial(_declare, Role.EXTENT)
operational = partial(_declare, Role.OPERATIONAL)


def declaration_of(field: FieldInfo) -> Declaration:
    return next((each for each in field.metadata if isinstance(each, Declaration)), Declaration())


def fields_with(role: Role, settings: type[BaseModel]) -> dict[str, FieldInfo]:
    return {
        name: field for name, field in settings.model_fields.items() if declaration_of(field).role is role
    }
