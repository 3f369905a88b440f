"""The TabNet file format, which contains no code: a signature line, one line of JSON, then float32 weights."""

import hashlib
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import ConfigDict, Field, ValidationError, model_validator

from dehusk.core.errors import InputError
from dehusk.core.matrix import NO_LEVEL, MatrixLayout
from dehusk.core.table import Table
from dehusk.models.tabnet.network import TabNet
from dehusk.models.tabnet.scaling import Scaler
from dehusk.models.tabnet.scoring import Scorer
from dehusk.models.tabnet.settings import FILE_SIGNATURE, TabNetSettings
from dehusk.schema.base import Document

FIRST_LINE = FILE_SIGNATURE + b" 1"


class FlagInput(Document):
    column: str
    level: str | None  # of a text column


class NumericInput(Document):
    model_config = ConfigDict(allow_inf_nan=False)

    column: str
    knots: Annotated[list[tuple[float, float]], Field(min_length=1)]  # (raw, scaled)
    missing: float


class FileHeader(Document):
    settings: TabNetSettings
    threshold: float = Field(ge=0, le=1)
    flags: list[FlagInput]
    numbers: list[NumericInput]
    sha256: str  # of the weights

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if not self.flags and not self.numbers:
            raise ValueError("no input column is named")
        return self


def to_bytes(scorer: Scorer, layout: MatrixLayout, table: Table, threshold: float = 0.5) -> bytes:
    """Serialise `scorer`, a TabNet's `FitResult.native`, with its decision `threshold`.

    `layout` maps the network's inputs to columns of `table`, whose names and levels are stored.
    """
    columns = [table.columns[source] for source in layout.sources.tolist()]
    flags = [
        FlagInput(column=column.name, level=None if level == NO_LEVEL else (column.categories or ())[level])
        for column, level in zip(columns[: layout.n_flags], layout.levels.tolist(), strict=False)
    ]
    numbers = [
        NumericInput(column=column.name, knots=np.column_stack(knots).tolist(), missing=missing)
        for column, knots, missing in zip(
            columns[layout.n_flags :], scorer.scaler.knots, scorer.scaler.missing.tolist(), strict=True
        )
    ]
    weights = b"".join(tensor.cpu().numpy().astype("<f4").tobytes() for tensor in scorer.network.state_dict().values())
    digest = hashlib.sha256(weights).hexdigest()
    header = FileHeader(
        settings=scorer.network.settings, threshold=threshold, flags=flags, numbers=numbers, sha256=digest
    )
    return b"\n".join([FIRST_LINE, header.model_dump_json().encode(), weights])


def from_bytes(content: bytes) -> tuple[FileHeader, Scorer]:
    """Parse the output of `to_bytes` into its header and a CPU scorer. Raises InputError if it is malformed."""
    first_line, header_json, weights = [*content.split(b"\n", 2), b"", b""][:3]
    if first_line != FIRST_LINE:
        raise InputError("another version of dehusk saved it, or its line endings were converted")
    try:
        header = FileHeader.model_validate_json(header_json)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"its header is malformed at {detail['loc']!r:.80}: {detail['msg']}") from None
    if hashlib.sha256(weights).hexdigest() != header.sha256:
        raise InputError("its weights fail the SHA-256 check, so they were truncated or modified")

    network = _load_network(len(header.flags) + len(header.numbers), header.settings, weights)
    knots = [(raw, scaled) for raw, scaled in (np.array(number.knots).T for number in header.numbers)]
    scaler = Scaler(knots, np.array([number.missing for number in header.numbers]))
    return header, Scorer(network, scaler, torch.device("cpu"))


def _load_network(n_columns: int, settings: TabNetSettings, weights: bytes) -> TabNet:
    mismatch_error = InputError("its weights do not match the network that its header describes")
    width, steps = settings.n_d + settings.n_a, settings.n_steps
    layer_count = settings.n_shared - 1 + (steps + 1) * settings.n_independent
    # The large matrices are counted first, so that a small file cannot force a very large allocation.
    if 4 * (n_columns * (2 * width + steps * settings.n_a) + layer_count * 2 * width**2) > len(weights):
        raise mismatch_error
    network = TabNet(n_columns, settings, np.random.default_rng(0))
    tensors = list(network.state_dict().values())
    sizes = [tensor.numel() for tensor in tensors]
    if 4 * sum(sizes) != len(weights):
        raise mismatch_error
    values = torch.from_numpy(np.frombuffer(weights, "<f4").astype(np.float32))
    for tensor, part in zip(tensors, values.split(sizes), strict=True):
        tensor.copy_(part.view_as(tensor))
    return network
