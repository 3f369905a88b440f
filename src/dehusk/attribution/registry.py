"""The registry of file interventions."""

from typing import NamedTuple

import numpy as np

from dehusk.attribution.effects import compute_effect
from dehusk.attribution.intervention import FileIntervention, InterventionInput, UntestableError
from dehusk.attribution.structure_ablation import StructureAblationIntervention
from dehusk.attribution.wrapped_pairs import PackedPairIntervention, WrappedPairIntervention
from dehusk.schema.summary import InterventionEffect

FILE_INTERVENTIONS: list[FileIntervention] = [
    PackedPairIntervention(),
    WrappedPairIntervention(),
    StructureAblationIntervention(),
]


class InterventionResults(NamedTuple):
    effects: tuple[InterventionEffect, ...]
    untestable_reasons: dict[str, str]  # by the intervention's name


def measure_interventions(inputs: InterventionInput) -> InterventionResults:
    """Run every registered intervention on `inputs`."""
    effects, untestable_reasons = [], {}
    effect_by_rows: dict[bytes | None, InterventionEffect] = {}
    for intervention in FILE_INTERVENTIONS:
        try:
            pairs_by_change = intervention.score_pairs(inputs)
        except UntestableError as error:
            untestable_reasons[intervention.name] = str(error)
            continue
        for change, pairs in pairs_by_change.items():
            # With a single packer, the packed pairs and that wrapper's pairs are the same rows.
            rows_key = np.concatenate(pairs.table_rows).tobytes() if pairs.table_rows else None
            if rows_key in effect_by_rows:
                effect = effect_by_rows[rows_key].replace_fields(intervention=intervention.name, change=change)
            else:
                effect = compute_effect(intervention.name, change, pairs, inputs)
            if rows_key is not None:
                effect_by_rows[rows_key] = effect
            effects.append(effect)
    return InterventionResults(tuple(effects), untestable_reasons)
