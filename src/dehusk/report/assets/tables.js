// Tables: sorting, search, filters, paging, and a cue where one scrolls sideways.

const INITIAL_ROW_COUNT = 15;
const ROWS_PER_PAGE = 500;
const MIN_SORTABLE_ROW_COUNT = 7;

/** Add sorting and paging to `table`. Return a function that shows only the rows that satisfy a predicate. */
function enhanceTable(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const moreButton = createElement("button", { className: "more" });
  const status = createElement("span", { className: "muted", role: "status" });
  const footer = createElement("p", { className: "paging" }, status, moreButton);
  let limit = rows.length > INITIAL_ROW_COUNT + 5 ? INITIAL_ROW_COUNT : Infinity;
  let predicate = () => true;

  function renderRows() {
    let matchCount = 0;
    for (const row of [...body.rows]) row.hidden = !predicate(row) || ++matchCount > limit;
    moreButton.hidden = matchCount <= limit;
    moreButton.textContent = `Show ${formatCount(Math.min(matchCount - limit, ROWS_PER_PAGE), "more row")}`;
    footer.hidden = moreButton.hidden && matchCount === rows.length;
    const total = matchCount > limit && matchCount < rows.length
      ? formatCount(matchCount, "matching row") : formatCount(rows.length, "row");
    status.textContent = `${Math.min(matchCount, limit).toLocaleString("en")} of ${total}`;
  }
  moreButton.onclick = () => { limit += ROWS_PER_PAGE; renderRows(); };
  table.parentElement.after(footer);
  renderRows();

  const headings = selectAll('th[scope="col"]', table);
  headings.forEach((heading, index) => {
    heading.dataset.heading = heading.textContent; // printed from here: Chromium omits buttons from repeated headers
    const button = createElement("button", { title: "Sort" }, ...heading.childNodes);
    heading.append(button);
    button.onclick = () => {
      const isNumeric = rows.some((row) => row.cells[index].dataset.value);
      const isDescending = heading.ariaSort ? heading.ariaSort === "ascending" : isNumeric;
      const getKey = ({ cells }) =>
        isNumeric ? Number(cells[index].dataset.value ?? -Number.MAX_VALUE) : cells[index].textContent;
      const compare = isNumeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
      body.append(...rows.toSorted((a, b) => compare(getKey(a), getKey(b)) * (isDescending ? -1 : 1)));
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = isDescending ? "descending" : "ascending";
      renderRows();
    };
  });
  return (newPredicate) => { predicate = newPredicate; renderRows(); };
}

/** Connect the search box and the filter menus of `container` to its table. */
function enableFilters(container) {
  const table = selectOne("table", container);
  const rows = [...table.tBodies[0].rows];
  const headings = selectAll('th[scope="col"]', table).map((heading) => heading.textContent);
  const getCellText = (row, menu) => row.cells[headings.indexOf(menu.dataset.filter)].textContent;
  const searchText = new Map(rows.map((row) => [row, `${row.textContent} ${selectOne(".name", row).title}`.toLowerCase()]));
  const filterRows = enhanceTable(table);
  const menus = selectAll("[data-filter]", container);
  for (const menu of menus) {
    const values = [...new Set(rows.map((row) => getCellText(row, menu)))].filter(Boolean).sort();
    menu.append(...values.map((value) => new Option(value, value)));
  }
  selectOne(".filters", container).oninput = () => {
    const query = selectOne("[type=search]", container).value.trim().toLowerCase();
    filterRows((row) =>
      searchText.get(row).includes(query) && menus.every((menu) => !menu.value || getCellText(row, menu) === menu.value));
  };
}

selectAll(".filterable").forEach(enableFilters);
for (const table of selectAll("main figure table:not(.filterable *, header *)")) {
  if (table.tBodies[0].rows.length >= MIN_SORTABLE_ROW_COUNT) enhanceTable(table);
}

const overflowObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const overflows = target.scrollWidth > target.clientWidth + 1;
    // In the next frame, because showing the cue resizes other observed elements.
    requestAnimationFrame(() => target.parentElement?.classList.toggle("overflows", overflows));
  }
});
const observeOverflow = (root) => selectAll(".scroll", root).forEach((element) => overflowObserver.observe(element));
observeOverflow(document);
