"""`why` for a model that reads whole files: attribute one score by occlusion."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from dehusk.attribution.occlusion import MAX_FILE_BYTES, occlude_file
from dehusk.attribution.occlusion_plan import PARSED_REGIONS, label_bytes, plan_file_occlusion
from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.models.detector import Detector
from dehusk.pe.files import read_file
from dehusk.rules.book import RuleBook
from dehusk.rules.locations import classify_hit
from dehusk.runtime.isolation import Failure, map_isolated
from dehusk.schema.attribution import StructureEffect

OCCLUSION_ROUNDS = 8  # each overwrites the concepts in one random order for each fill


class _OccludedFile(NamedTuple):
    score: float
    by_concept: Array  # (CONCEPTS,) the mean fall in score when the concept is overwritten
    structures: list[StructureEffect]

    @property
    def remainder_score(self) -> float:
        return self.score - float(self.by_concept.sum())


def attribute_bytes(samples: Sequence[Sample], detector: Detector, rules: RuleBook, top: int) -> dict[str, Any]:
    """Return the fields of FileAttribution for the first of `samples`, contrasted with the second if there is one."""
    file, *references = (_occlude_sample(sample, detector, rules) for sample in samples)
    by_concept, base = file.by_concept.copy(), file.remainder_score
    for reference in references:
        by_concept -= reference.by_concept
        # With every concept overwritten, two files differ only in sizes, offsets and byte statistics.
        by_concept[CONCEPTS.index(Concept.LAYOUT)] += file.remainder_score - reference.remainder_score
        base = reference.score
    by_concept = by_concept.round(12)  # the residue of changes that cancel
    return {
        "method": "occlusion",
        "output": "score",
        "slope": None,
        "base": base,
        "total": by_concept.sum(),
        "margin": file.score,
        "concepts": {
            CONCEPTS[index]: by_concept[index]
            for index in np.argsort(-np.abs(by_concept), kind="stable")
            if by_concept[index]
        },
        "structures": file.structures[:top],
    }


def _occlude_sample(sample: Sample, detector: Detector, rules: RuleBook) -> _OccludedFile:
    assert detector.score_bytes
    if (size := sample.path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{sample.name} has {size:,} bytes; occlusion is limited to {MAX_FILE_BYTES:,}.")
    [(_, plan)] = map_isolated(partial(plan_file_occlusion, None), [sample.path], workers=1)
    if isinstance(plan, Failure):
        raise InputError(f"{sample.name} cannot be read: {plan.reason}.")
    data, rng = read_file(sample.path), create_rng(0, "occlusion")
    labels = label_bytes(plan, lru_cache(None)(lambda context: classify_hit(context, rules).concept_shares))
    rounds = [occlude_file(data, plan, labels, detector.score_bytes, rng) for _ in range(OCCLUSION_ROUNDS)]
    score = rounds[0].original_score
    path_scores = np.concatenate([result.path_scores for result in rounds])
    if np.isnan(path_scores).any():
        raise InputError(f"{detector.name} raised an error on {sample.name} with some of its bytes overwritten.")
    if any(result.original_score != score for result in rounds):
        raise InputError(f"{detector.name} gives different scores for the same bytes. Make it deterministic.")
    path_concepts = np.concatenate([result.path_concepts for result in rounds])
    falls = -np.diff(path_scores, prepend=score) / len(path_scores)
    structures = []
    for label in rounds[0].structure_scores:
        occluded_score = np.mean([result.structure_scores[label] for result in rounds])
        if not np.isnan(occluded_score) and not np.isclose(occluded_score, score, rtol=1e-12, atol=0):
            is_parsed = label.region in PARSED_REGIONS
            structures.append(StructureEffect(structure=label.label, score=occluded_score, is_parsed=is_parsed))
    structures.sort(key=lambda effect: (effect.is_parsed, -abs(effect.score - score)))
    return _OccludedFile(score, np.bincount(path_concepts.ravel(), falls.ravel(), len(CONCEPTS)), structures)
