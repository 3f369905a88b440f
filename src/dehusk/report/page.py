"""The report as one offline page."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from functools import cache
from html import escape, unescape
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from dehusk.core.taxonomy import Concept
from dehusk.core.text import escape_unprintable
from dehusk.report import excerpt, html_fragments
from dehusk.report.blocks import Axis, Section
from dehusk.report.finding import build_finding_blocks
from dehusk.report.glossary import CONCEPT_DEFINITIONS, TermTracker
from dehusk.report.sections import LEVELS, build_sections
from dehusk.report.sections.files import describe_file_contributions, list_file_details
from dehusk.report.summary import build_headline
from dehusk.report.table import format_interval, format_percent
from dehusk.report.table_export import get_csv_path
from dehusk.report.view import ResultView
from dehusk.schema.findings import FeatureClassification
from dehusk.schema.result import ResultDocument

SCRIPT_NAMES = ("common.js", "tables.js", "toml.js", "overrides.js", "files.js", "page.js")
_CHIP = re.compile(r'<span class="chip \w+">(\w+)</span>')
# Sample text and table data, which are not searched for glossary terms.
_DATA_MARKUP = re.compile(r"(?s)<(bdi|pre|code)\b.*?</\1>|<td class=\"code\">.*?</td>|<[^>]*>")


def render_page(view: ResultView, sections: Mapping[str, Section]) -> str:
    """Return report.html, with its style sheet and scripts inlined."""
    style, script = _read_assets("page.css"), _read_assets(*SCRIPT_NAMES)
    page_data = {"resultId": _compute_result_id(view.result), **_build_override_data(view.result)}
    page_data |= {"files": list_file_details(view), "fileNote": describe_file_contributions(view)}
    return (
        _create_environment()
        .get_template("page.html")
        .render(
            view=view,
            headline=build_headline(view),
            levels=LEVELS,
            sections=sections,
            terms=TermTracker(),
            style=Markup(style),
            script=Markup(script),
            policy=f"default-src 'none'; style-src {_compute_csp_hash(style)}; "
            f"script-src {_compute_csp_hash(script)}; img-src data:; base-uri 'none'; form-action 'none'",
            page_data=Markup(json.dumps(page_data, separators=(",", ":")).replace("<", r"\u003c")),
        )
    )


def render_notebook_frame(result: ResultDocument) -> str:
    """Return the page in a sandboxed iframe, from which it can neither restyle nor access the notebook."""
    view = ResultView(result)
    return (
        '<iframe title="dehusk report" sandbox="allow-scripts allow-downloads" '
        f'style="width:100%;height:44rem;border:0" srcdoc="{escape(render_page(view, build_sections(view)))}"></iframe>'
    )


def _read_assets(*names: str) -> str:
    return "\n".join(files(__package__).joinpath("assets", name).read_text("utf-8") for name in names)


def _compute_result_id(result: ResultDocument) -> str:
    """Return the key of `result` in the browser's storage. Applying overrides to `result` does not change it."""
    digests = [dataset.digest for dataset in result.datasets]
    features = sorted(finding.feature for finding in result.findings)
    identity = json.dumps([result.kind, digests, features, result.provenance.model_dump(mode="json")])
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _build_override_data(result: ResultDocument) -> dict[str, Any]:
    """Return what overrides.js needs to write a verdict file: exact feature names, and the applied overrides."""

    def build_entry(feature: str, override: FeatureClassification) -> dict[str, Any]:
        return {"feature": feature, **override.model_dump(include={"concept", "reason", "bears_on_security"})}

    applied = [build_entry(finding.feature, finding) for finding in result.findings if finding.overruled]
    if result.overrides:
        from dehusk.evidence.overrides import get_feature_identity

        # An override of a finding is kept under the finding's name only, so that removing it leaves no alias.
        finding_identities = {get_feature_identity(item["feature"]) for item in applied}
        applied += [
            build_entry(*item)
            for item in result.overrides.items()
            if get_feature_identity(item[0]) not in finding_identities
        ]
    return {
        "findings": [{"feature": finding.feature, "concept": finding.concept} for finding in result.findings],
        "applied": applied,
    }


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        finalize=lambda value: (
            escape_unprintable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"fragments": html_fragments, "excerpt": excerpt, "concepts": list(Concept)}
    environment.globals |= {"build_finding_blocks": build_finding_blocks, "get_csv_path": get_csv_path}
    environment.globals["concept_definitions"] = CONCEPT_DEFINITIONS
    environment.filters |= {
        "percent": format_percent,
        "interval": format_interval,
        "axis_position": _compute_axis_position,
        "extract_prose": lambda markup: unescape(_DATA_MARKUP.sub(" ", markup)),
        "extract_chips": _CHIP.findall,
        "thousands": "{:,}".format,
    }
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment


def _compute_axis_position(value: float, axis: Axis, *, inverted: bool = False) -> float:
    """Return the position of `value` as a percentage of the length of `axis`."""
    low, high = axis.ticks[0][0], axis.ticks[-1][0]
    share = (value - low) / (high - low) if high > low else 0.5
    share = min(max(share, 0), 1)
    return round(100 * (1 - share if inverted else share), 2)


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
