// The detail panel, navigation, the theme and printing.

const panel = selectOne("#panel");
let pressStartedOnBackdrop = false;

function openPanel(content, finding) {
  panel.close();
  selectOne("#panel-content").replaceChildren(content);
  selectOne("#override-form").hidden = !finding;
  if (finding) fillForm(finding);
  panel.showModal();
  panel.scrollTop = 0;
  observeOverflow(panel);
}

function openFinding(index) {
  openPanel(selectOne(`#finding-${index}`).content.cloneNode(true), pageData.findings[index]);
}

const isOnBackdrop = (event) => event.target === panel && event.clientX < panel.getBoundingClientRect().left;

function expandSection(hash) {
  const details = selectOne(":scope > details.section", document.getElementById(hash.slice(1)) ?? document.head);
  if (details) details.open = true;
}

selectOne("#close").onclick = () => panel.close();
panel.onpointerdown = (event) => { pressStartedOnBackdrop = isOnBackdrop(event); };
document.addEventListener("click", (event) => {
  const opener = event.target.closest("[data-finding], [data-file]");
  const link = event.target.closest('a[href^="#"]');
  if (opener?.dataset.finding) openFinding(opener.dataset.finding);
  else if (opener) openPanel(buildFileDetails(opener));
  else if (link) {
    expandSection(link.getAttribute("href"));
    if (location.protocol === "about:") { // in a notebook's frame, following the link would load the notebook
      event.preventDefault();
      selectOne(link.getAttribute("href")).scrollIntoView();
    }
  } else if (pressStartedOnBackdrop && isOnBackdrop(event)) panel.close(); // not a text selection that ends there
});
expandSection(location.hash);

selectOne("#theme").onclick = () => {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
};

const sectionObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    selectOne(`nav a[href="#${target.id}"]`).ariaCurrent = isIntersecting ? "true" : null;
  }
}, { rootMargin: "-10% 0px -89% 0px" });
for (const section of selectAll("main > :is(header, section)")) sectionObserver.observe(section);

// Whole sections are printed. What is collapsed inside them prints as a note: a study has too many trees to print.
addEventListener("beforeprint", () => {
  const collapsed = selectAll("details.section:not([open])");
  for (const details of collapsed) details.open = true;
  addEventListener("afterprint", () => collapsed.forEach((details) => { details.open = false; }), { once: true });
});
