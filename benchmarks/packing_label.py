"""Measure the accuracy of the packing label and of pefile's `peutils.is_probably_packed`.

    python benchmarks/packing_label.py MANIFEST...

A manifest has the columns `path` and `packed`. An unknown label does not count as correct. Each packed file is also
assessed in two in-memory variants: with its sections renamed, and with its stub zeroed as well.
"""

import argparse
import csv
import time
from collections import Counter, defaultdict
from pathlib import Path

import pefile
import peutils
from measure import measure

from dehusk.pe.image import Image, MalformedFileError
from dehusk.pe.packing import assess_packing
from dehusk.pe.signatures import STUB_SEARCH_BYTES
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec


def build_variants(content: bytes, packed: bool) -> dict[str, bytes]:
    """Return `content` by variant name, with the renamed and stub-zeroed variants if it is `packed`."""
    if not packed:
        return {"unpacked": content}
    image = Image(content)
    renamed = bytearray(content.replace(b"UPX!", bytes(4)))
    for section, name in zip(image.sections, (b".text", b".data", b".rsrc"), strict=False):
        start = section.header.get_file_offset()
        renamed[start : start + 8] = name.ljust(8, b"\0")
    entry = image.rva_to_offset(image.entry_rva)
    without_stub = renamed[:entry] + bytes(STUB_SEARCH_BYTES) + renamed[entry + STUB_SEARCH_BYTES :]
    return {"packed": content, "packed, renamed": bytes(renamed), "packed, renamed, stub zeroed": bytes(without_stub)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    assess_packing(Image(build_pe(PeSpec())))  # compiles the entropy kernel
    counts, seconds = defaultdict(Counter), Counter()
    with measure() as cost:
        for manifest in arguments.manifests:
            for row in csv.DictReader(manifest.read_text().splitlines()):
                expected = row["packed"] == "1"
                try:
                    contents = build_variants((manifest.parent / row["path"]).read_bytes(), expected)
                    images = {variant: Image(content) for variant, content in contents.items()}
                except MalformedFileError as error:
                    print(f"skipped {row['path']}: {error}")
                    continue
                for variant, image in images.items():
                    start = time.thread_time()
                    packing = assess_packing(image)
                    seconds["dehusk"] += time.thread_time() - start
                    outcome = (
                        "unknown"
                        if packing.packed is None
                        else "correct"
                        if packing.packed == expected
                        else "incorrect"
                    )
                    counts[variant].update(["files", outcome, *["named"] * (packing.packer is not None)])
                    if outcome != "correct":
                        print(f"{outcome}: {row['path']} ({variant}): {', '.join(packing.signs)}")
                    if not arguments.no_peer:
                        parsed = pefile.PE(data=image.data, fast_load=True)
                        start = time.thread_time()
                        counts[variant]["peer correct"] += peutils.is_probably_packed(parsed) == expected
                        seconds["peer"] += time.thread_time() - start
    headings = ["files", "correct", "unknown", "incorrect", "named"] + ["peer correct"] * (not arguments.no_peer)
    print(f"{'':30}", *(f"{heading:>12}" for heading in headings))
    for variant, count in counts.items():
        print(f"{variant:30}", *(f"{count[heading]:12}" for heading in headings))
    file_count = sum(count["files"] for count in counts.values())
    print(
        *(f"{tool}: {1000 * total / file_count:.2f} ms a file;" for tool, total in seconds.items()),
        f"whole run: {cost}",
    )


if __name__ == "__main__":
    main()
