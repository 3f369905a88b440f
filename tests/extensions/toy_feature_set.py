"""A complete feature set in one module: the number of occurrences of each of three keywords in a file."""

import re

import numpy as np

from dehusk.core.feature import Family, Feature
from dehusk.features.protocols import EncodedRow, ExtractionPlan, Extractor, FeatureSet, LocatedFeature, Locator

KEYWORDS = {"toy_alpha": b"keyword alpha", "toy_beta": b"keyword beta", "toy_gamma": b"keyword gamma"}


class ToyExtractor(Extractor):
    cache_key = "toy 1"
    notes = ("The toy columns count keywords.",)

    def __init__(self):
        self.names = list(KEYWORDS)

    def extract_row(self, image):
        counts = [image.data.count(keyword) for keyword in KEYWORDS.values()]
        return EncodedRow(np.array(counts, np.int64).tobytes(), [])

    def decode_columns(self, rows):
        yield self.names, np.array([np.frombuffer(row.numbers, np.int64) for row in rows])


class ToyLocator(Locator):
    def __init__(self, names, max_hits):
        self.names, self._max_hits = names, max_hits

    def locate_features(self, image):
        hits = {}
        for name in self.names:
            ranges = [(match.start(), len(match[0])) for match in re.finditer(KEYWORDS[name], image.data)]
            hits[name] = LocatedFeature(ranges[: self._max_hits], len(ranges))
        return hits


class ToyFeatureSet(FeatureSet):
    name = "toy"

    def parse_column_name(self, name):
        if name not in KEYWORDS:
            return None
        return Feature(name, Family.STRING, KEYWORDS[name], title=f'occurrences of "{KEYWORDS[name].decode()}"')

    def match_model_inputs(self, inputs):
        is_match = set(inputs.names) <= KEYWORDS.keys() if inputs.names else inputs.column_count == len(KEYWORDS)
        return ExtractionPlan(self.name) if is_match else None

    def create_extractor(self, options):
        return ToyExtractor()

    def create_locator(self, features, max_hits):
        return ToyLocator([feature.name for feature in features if feature.name in KEYWORDS], max_hits)
