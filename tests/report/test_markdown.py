import pytest
from markdown_it import MarkdownIt

from dehusk.core.text import escape_unprintable
from dehusk.report.markdown import render_markdown
from dehusk.report.view import ResultView
from dehusk.workflows.result import Result
from tests.report.untrusted_inputs import NAMES, TABLE_NAME


def parse_inline_tokens(markdown):
    blocks = MarkdownIt().enable("table").parse(markdown)
    assert not {"html_block", "fence", "code_block"} & {block.type for block in blocks}
    return [(span.type, span.content) for block in blocks for span in block.children or ()]


@pytest.mark.parametrize("kind", ["audit", "study", "mitigation"])
def test_summary_is_short_and_contains_only_expected_markup(get_result_directory, kind):
    summary = (get_result_directory(kind) / "summary.md").read_text("utf-8")
    assert len(summary.splitlines()) < 100
    parsed = parse_inline_tokens(summary)
    assert {kind for kind, _ in parsed} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert ("text", f"xgboost on the dataset {TABLE_NAME}.parquet") in parsed


def test_untrusted_names_render_as_code(get_result_directory):
    parsed = parse_inline_tokens((get_result_directory("audit") / "summary.md").read_text("utf-8"))
    assert all(("code_inline", escape_unprintable(name)) in parsed for name in NAMES)


@pytest.mark.parametrize("alert", [*NAMES, "see #12 :smile: @a|`b", "a\\|b"])
def test_untrusted_text_renders_literally(get_result_directory, alert):
    result = Result.read(get_result_directory("audit"))
    result = result.model_copy(update={"summary": result.summary.model_copy(update={"alerts": (alert,)})})
    parsed = parse_inline_tokens(render_markdown(ResultView(result)))
    assert escape_unprintable(alert) in "".join(text for _, text in parsed)
    assert not [text for kind, text in parsed if kind == "text" and ("@" in text or "#12" in text)]
