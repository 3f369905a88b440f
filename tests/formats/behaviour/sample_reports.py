"""Synthetic CAPE reports and capa results, in the layout of real ones."""

import gzip
import hashlib
import json


def make_digest(number, algorithm="sha256"):
    return hashlib.new(algorithm, str(number).encode()).hexdigest()


def make_cape_report(number, apis=("NtClose",), signatures=(), version="2.4-CAPE", name="x.exe", **summary):
    return {
        "info": {"version": version},
        "malscore": 10.0,
        "detections": [{"family": "Emotet"}],
        "target": {
            "file": {"name": name, "yara": [{"name": "Emotet"}]}
            | {algorithm: make_digest(number, algorithm) for algorithm in ("md5", "sha256")}
        },
        "behavior": {"processes": [{"calls": [{"api": api, "arguments": []} for api in apis]}], "summary": summary},
        "signatures": list(signatures),
    }


def make_caps_record(number, *names):
    return {
        "sha256": make_digest(number),
        "caps": [{"Capability": name, "Namespace": "host-interaction"} for name in names],
    }


def make_capa_result(number, rules, flavor="static"):
    meta = {"version": "7.0.1", "flavor": flavor, "sample": {"sha256": make_digest(number)}}
    return {"meta": meta, "rules": {name: {"meta": rule_meta, "matches": []} for name, rule_meta in rules.items()}}


def write_reports(path, *documents):
    text = "\n".join(map(json.dumps, documents)).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path
