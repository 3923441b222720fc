"""What every schema of a body is built on, and the plain types of their fields."""

from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mmserve.request import MAX_LABELS, MAX_TOP_LOGPROBS, TOKEN_LIMITS

_MAX_FIELDS = 256

FIELD_NAMES: set[object] = set()
"""Of all schemas. Any other key in a body is the client's own text."""

T = TypeVar("T")


def _whole(value: Any) -> Any:
    """Clients in languages with one number type write 50.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def few_keys(limit: int) -> BeforeValidator:
    """`max_length` would be checked only after every entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > limit:
            raise ValueError(f"has {len(value)} entries, but the limit is {limit}")
        return value

    return BeforeValidator(check)


ListOf = Annotated[list[T], Field(fail_fast=True)]
"""A plain list reports every bad item, and a million errors take a gigabyte."""
WHOLE = BeforeValidator(_whole)
Count = Annotated[int, Field(ge=0, lt=2**31), WHOLE]
Positive = Annotated[Count, Field(ge=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), WHOLE]
Labels = Annotated[ListOf[int], Field(max_length=MAX_LABELS)]
CacheSalt = Annotated[str, Field(max_length=1024)]
RequestName = Annotated[str, Field(min_length=1, max_length=256)]


def token_limit(name: str) -> Any:
    """A field that another route's name also fills, or the answer would have no limit at all."""
    others = (other for other in TOKEN_LIMITS if other != name)
    return Field(None, validation_alias=AliasChoices(name, *others))


def joint_salt(cache_salt: str | None, extra_key: str | None) -> str | None:
    """SGLang's two names for parting the caches."""
    return repr((cache_salt or "", extra_key)) if extra_key else cache_salt


class Schema(BaseModel):
    """No coercion, no NaN, and null means the default. A field's docstring is shown in /docs."""

    # Frozen, or pydantic would copy each default that is a schema for every call.
    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, use_attribute_docstrings=True, frozen=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        for name, field in cls.model_fields.items():
            alias = field.validation_alias or name
            FIELD_NAMES.update(alias.choices if isinstance(alias, AliasChoices) else [alias])

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"has {len(data)} fields, but the limit is {_MAX_FIELDS}")
        return {key: value for key, value in data.items() if value is not None}
