"""The base class of stored models, array serialisation, and estimates with confidence intervals."""

import base64
import io
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from dehusk.core.arrays import Array


class Document(BaseModel):
    """An immutable model that rejects unknown fields and serialises NaN and infinity as strings."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced. Unlike `model_copy`, this validates names and values."""
        return type(self).model_validate(dict(self) | changes)


def _encode_array(array: Array) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return base64.b64encode(buffer.getvalue()).decode()


def _decode_array(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else np.load(io.BytesIO(base64.b64decode(value)))


StoredArray = Annotated[Array, PlainValidator(_decode_array), PlainSerializer(_encode_array, when_used="json")]


class Estimate(Document):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Rate(Estimate):
    """A proportion, with the number of rows from which it was estimated."""

    rows: int
