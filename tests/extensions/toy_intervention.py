"""A complete FileIntervention in one module: it appends zero bytes to each file, for models that read bytes."""

import numpy as np

from dehusk.attribution.intervention import ScoredPairs
from dehusk.core.taxonomy import Concept


class PaddingIntervention:
    name = "toy padding"

    def score_pairs(self, inputs):
        if inputs.samples is None or not inputs.detectors or not inputs.detectors[0].score_bytes:
            return {}
        detector, contents = inputs.detectors[0], [sample.path.read_bytes() for sample in inputs.samples]
        pairs = ScoredPairs(
            concept=Concept.LAYOUT,
            original_scores=detector.score_bytes(contents)[None],
            modified_scores=detector.score_bytes([content + bytes(1 << 16) for content in contents])[None],
            thresholds=np.array([detector.threshold]),
            group_ids=np.arange(len(contents)),
        )
        return {"zero padding": pairs}
