// The panel of one file. There can be thousands, so each is built on demand from `pageData.files`.

/** Return a table of `rows`, each [label, signed contribution, verdict, finding index or null]. */
function buildContributionTable({ title, rows }) {
  const largest = Math.max(...rows.map(([, value]) => Math.abs(value))) || 1;
  const buildRow = ([label, value, verdict, findingIndex]) => {
    const name = createElement(findingIndex === null ? "span" : "button", { className: "name" }, createElement("bdi", {}, label));
    if (findingIndex !== null) name.dataset.finding = findingIndex;
    const bar = createElement("i", { className: value < 0 ? "negative" : "" });
    bar.style.width = `${50 * Math.abs(value) / largest}%`;
    const valueText = value.toLocaleString("en", { signDisplay: "exceptZero", minimumFractionDigits: 3 });
    return createElement("tr", { className: verdict },
      createElement("td", {}, name),
      createElement("td", {}, createElement("span", { className: `chip ${verdict}` }, verdict)),
      createElement("td", { className: "diverging" }, createElement("div", {}, bar)),
      createElement("td", { className: "change" }, valueText));
  };
  const table = createElement("table", {}, createElement("tbody", {}, ...rows.map(buildRow)));
  return createElement("figure", {}, createElement("figcaption", {}, title), createElement("div", { className: "scroll" }, table));
}

function buildFileDetails(button) {
  const { definitions, tables } = pageData.files[button.dataset.file];
  const items = definitions.flatMap(([term, value]) => [createElement("dt", {}, term), createElement("dd", {}, value)]);
  return createElement("div", {},
    createElement("h2", { id: "panel-title" }, createElement("bdi", {}, button.textContent)),
    createElement("dl", { className: "definitions" }, ...items),
    ...tables.map(buildContributionTable),
    createElement("p", { className: "muted" }, pageData.fileNote));
}
