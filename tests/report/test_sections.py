"""Sections for evidence that the shared results lack, rendered from values added to one of them."""

from dehusk.report.finding import build_excerpt_blocks
from dehusk.report.markdown import render_markdown
from dehusk.report.outputs import render_outputs
from dehusk.report.redaction import redact_result
from dehusk.report.view import ResultView
from dehusk.schema.base import Estimate, Rate
from dehusk.schema.findings import TokenShare
from dehusk.schema.mitigation import WrapperErrors
from dehusk.schema.result import LimitCheck
from dehusk.schema.slices import Slice, TimeSummary, WorstSlice
from dehusk.schema.summary import InterventionEffect, StructureOcclusion
from dehusk.workflows.result import Result

RATE = Rate(value=0.25, low=0.2, high=0.3, rows=200)
SHARE = Estimate(value=0.75, low=0.7, high=0.8)


def read_with_summary_fields(directory, **fields):
    result = Result.read(directory)
    return result.replace_fields(summary=result.summary.replace_fields(**fields))


def test_summary_lists_wrappers_and_both_limits(get_result_directory):
    effect = InterventionEffect(
        intervention="wrappers",
        change="nsis",
        concept="packing",
        pairs=200,
        changed=RATE,
        to_malicious=41,
        to_benign=9,
        mean_score_change=0.2,
        concepts={"packing": 0.9, "layout": 0.05},
        features={"sectionsMaxEntropy": 0.8},
        artifact_share=SHARE,
    )
    result = read_with_summary_fields(get_result_directory("audit"), wrappers={"nsis": effect}, interventions=(effect,))
    result = result.replace_fields(
        limit=LimitCheck(limit=0.5, outcome="within", sentence="First."),
        false_positive_limit=LimitCheck(limit=0.01, outcome="exceeded", sentence="Second."),
    )
    markdown = render_markdown(ResultView(result))
    assert "| nsis | 200 | 25.0% (20.0% to 30.0%) | 41 | 9 | packing 90.0%; top feature: " in markdown
    assert "**Artifact reliance: within the limit.** First." in markdown
    assert "**False positives: over the limit.** Second." in markdown


def test_slices_and_months_render_and_redact(get_result_directory):
    month = Slice(rows=200, errors=RATE, false_positives=RATE, verdicts={"artifact": SHARE, "behaviour": SHARE})
    result = read_with_summary_fields(
        get_result_directory("audit"),
        slices={"month": dict.fromkeys(("2023-11", "2024-03", "(unknown)"), month), "vendor": {"zqmark": month}},
        worst_slices=(
            WorstSlice(
                column="vendor", value="zqmark", kind="false positives", rate=RATE, other_rate=RATE, adjusted_p=0
            ),
        ),
        over_time=TimeSummary(
            first_month="2023-11", last_month="2024-03", months=2, aut_error=0.125, aut_f1=None, follows_training=None
        ),
    )
    outputs = {name: content.decode() for name, content in render_outputs(result).items()}
    assert all(text in outputs["report.html"] for text in ("Errors by month", "Decision shares by month", ">2024-01<"))
    assert "averages 12.5%" in outputs["summary.md"]
    assert "| vendor = zqmark | false positives | 200 | 25.0%" in outputs["summary.md"]
    assert outputs["tables/months.csv"].splitlines()[1].startswith("2023-11,200,0.25,")
    redacted = redact_result(result)
    assert "zqmark" not in redacted.model_dump_json()
    assert list(redacted.summary.slices) == ["month", "vendor"]
    assert list(redacted.summary.slices["vendor"]) == [redacted.summary.worst_slices[0].value]


def test_byte_model_summary_lists_structures_instead_of_features(get_result_directory):
    counts = {"zeros": 50, "random": 50}
    occlusion = StructureOcclusion(
        files=200,
        changed=RATE,
        flagged=100,
        to_benign=counts,
        to_malicious=dict.fromkeys(counts, 0),
        rejected=0,
        concept="toolchain",
        is_parsed=False,
    )
    result = read_with_summary_fields(get_result_directory("audit"), structures={"Rich header": occlusion})
    findings = tuple(finding.replace_fields(contribution=None) for finding in result.findings)
    markdown = render_markdown(ResultView(result.replace_fields(findings=findings)))
    assert "| Rich header | toolchain | 200 | 25.0% (20.0% to 30.0%) |" in markdown
    assert "| Feature |" not in markdown


def test_error_rate_names_the_wrapped_copies_behind_it(get_result_directory):
    result = Result.read(get_result_directory("files"))
    original = result.files[0].replace_fields(category="UB", flagged=False, manifest={"wrapper": "none"})
    copy = original.replace_fields(file="copy", flagged=True, original=original.file, manifest={"wrapper": "nsis"})
    summary = result.summary.replace_fields(errors={"UB": RATE.replace_fields(value=2 / 3, rows=3)}, robustness=None)
    outputs = render_outputs(result.replace_fields(files=(original, copy, copy), summary=summary))
    assert b"all 2 errors are wrapped copies (nsis)" in outputs["summary.md"]
    assert b"All 2 errors are wrapped copies (nsis)" in outputs["report.html"].partition(b"</header>")[0]
    assert b"Every flagged file is a wrapped copy" in outputs["summary.md"]
    assert b"so wrapping alone changed it" in outputs["report.html"]


def test_hash_bucket_example_shows_its_leading_name_or_a_note(get_result_directory):
    findings = Result.read(get_result_directory("files")).findings
    finding = next(finding for finding in findings if finding.observation and finding.observation.excerpts)
    rare, leading = (finding.observation.excerpts[0].replace_fields(string=name) for name in ("rare.dll", "Qt6.dll"))
    tokens = (TokenShare(token="qt6.dll", concept="toolchain", share=0.9, presence={}),)

    def list_blocks(*excerpts):
        observation = finding.observation.replace_fields(excerpts=excerpts)
        bucket = finding.replace_fields(tokens=tokens, observation=observation)
        return list(build_excerpt_blocks(bucket, only_first=True))

    assert list_blocks(rare, leading) == [leading]
    assert list_blocks(rare)[0].text == "Several names share this hash bucket. The example shows rare.dll."


def test_repair_summary_lists_wrapping_tools_but_not_packing_again(get_result_directory):
    result = Result.read(get_result_directory("mitigation"))

    def render_with_errors(name):
        errors = {name: WrapperErrors(false_positives=RATE, false_negatives=None)}
        remedies = tuple(remedy.replace_fields(wrapper_errors=errors) for remedy in result.remedies)
        return render_markdown(ResultView(result.replace_fields(remedies=remedies)))

    assert "| nsis | none (baseline)" in render_with_errors("nsis")
    assert "by wrapping tool" not in render_with_errors("packed")
