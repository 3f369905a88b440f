"""How many harmless files each wrapper gets flagged, by the EMBER2024 detector and by MalConv.

    python benchmarks/scorecard.py EMBER2024_all.model secml_malware-0.4-py3-none-any.whl MANIFEST...

Each MANIFEST is written by `dehusk wrap`.
"""

import argparse
from pathlib import Path

from occlusion import MalConv

import dehusk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ember_model", type=Path)
    parser.add_argument("malconv_wheel", type=Path)
    parser.add_argument("manifests", type=Path, nargs="+")
    args = parser.parse_args()
    malconv = MalConv(args.malconv_wheel)
    detectors = {
        "EMBER2024": (args.ember_model, {}),
        "MalConv": (lambda files: list(map(malconv.score_file, files)), {"model_input": "bytes", "features": "ember3"}),
    }
    for manifest in args.manifests:
        for name, (model, options) in detectors.items():
            result = dehusk.audit(manifest, model, runs=1, swaps=False, **options)
            flags = [file.flagged for file in result.files if file.manifest["wrapper"] == "none"]
            print(f"{manifest}, {name}: {sum(flags)} of {len(flags)} originals flagged", flush=True)
            for wrapper, effect in result.summary.wrappers.items():
                print(f"  {wrapper}: {effect.pairs} pairs, +{effect.to_malicious} flagged, -{effect.to_benign} cleared")


if __name__ == "__main__":
    main()
