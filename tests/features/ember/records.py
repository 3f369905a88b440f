"""EMBER records of synthetic files, and the published reference records."""

import gzip
import json
from functools import cache

from dehusk.features.ember.extraction.extractor import extract_record
from dehusk.pe.synthetic.spec import Signature
from tests.pe.samples import build_sample

KINDS = {"plain32": {}, "signed64": {"is_64": True, "signature": Signature()}, "packed32": {"packed": True}}


@cache
def _extract_record_json(name, version):
    return json.dumps(extract_record(build_sample(code=bytes(range(32)) * 20, **KINDS[name]), max(2, version)))


def make_record(name="plain32", version=3, number=0, **changes):
    """Return a new record of the synthetic file `name`, with `number` as its SHA-256 and `changes` applied."""
    record = json.loads(_extract_record_json(name, version)) | {"sha256": f"{number:064x}"} | changes
    if version == 1:
        del record["datadirectories"]
    return record


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def load_reference_records(shared):
    with gzip.open(shared / "data/ember2024/reference.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]
