"""Actions on a report page in Playwright."""

from dehusk.core.text import escape_unprintable

FEATURE_NAMES = "#findings tbody tr:visible td:first-child .name"


def list_visible_findings(page):
    return page.locator(FEATURE_NAMES).evaluate_all("(names) => names.map((name) => name.title)")


def open_finding(page, feature):
    page.locator(FEATURE_NAMES).nth(list_visible_findings(page).index(escape_unprintable(feature))).click()


def download_verdicts(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return path


def override_finding(page, feature, concept, reason):
    open_finding(page, feature)
    page.select_option("#concept", concept)
    page.fill("#reason", reason)
    page.click("#override")
