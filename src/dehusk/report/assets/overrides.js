// An analyst's overrides. Edits and unfinished reasons are kept in localStorage, under the result's id.

const STORAGE_KEY = `dehusk:${pageData.resultId}`;
const appliedOverrides = new Map(pageData.applied.map((entry) => [entry.feature, entry]));
const verdictsByConcept = new Map(selectAll("#concept option").map((option) => [option.value, option.parentElement.label]));
// `edits` maps a feature to its entry, or to null if its override was removed. `savedFile` is the last download.
let state = { edits: new Map(), drafts: new Map(), savedFile: null };
let isStorageAvailable = true; // false in a notebook's sandboxed frame, or when the quota is exceeded
let currentFinding = null;

function loadState() {
  if (!isStorageAvailable) return;
  try {
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};
    state = { edits: new Map(stored.edits), drafts: new Map(stored.drafts), savedFile: stored.savedFile ?? null };
  } catch {
    isStorageAvailable = false;
  }
}

/** Apply the function `modify` to the latest state, which another tab may have changed, and store it. */
function updateState(modify) {
  loadState();
  modify(state);
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify({ ...state, edits: [...state.edits], drafts: [...state.drafts] }));
  } catch {
    isStorageAvailable = false;
  }
}

const getOverrides = () => new Map([...new Map([...appliedOverrides, ...state.edits])].filter(([, entry]) => entry));
const formatOverrides = () => formatVerdictFile([...getOverrides().values()]);

/** Return the features whose edit differs from the overrides that this page was rendered with. */
function listPendingFeatures() {
  const serialise = (entry) => entry ? formatVerdictFile([entry]) : "";
  return [...state.edits.keys()].filter((key) => serialise(state.edits.get(key)) !== serialise(appliedOverrides.get(key)));
}

const hasUnsavedEdits = () => listPendingFeatures().length > 0 && state.savedFile !== formatOverrides();

function renderOverrides(message = "") {
  const overrides = getOverrides();
  const pendingFeatures = new Set(listPendingFeatures());
  for (const mark of selectAll(".pending")) mark.remove();
  for (const button of selectAll("#findings [data-finding]")) {
    const { feature } = pageData.findings[button.dataset.finding];
    if (!pendingFeatures.has(feature)) continue;
    const textContent = overrides.has(feature) ? `to be ${overrides.get(feature).concept}` : "override to be removed";
    button.after(createElement("i", { className: "mark pending", textContent }));
  }
  const total = formatCount(overrides.size, "override");
  const storage = isStorageAvailable ? "kept in this browser" : "lost if you close this page";
  const status = hasUnsavedEdits()
    ? `${formatCount(pendingFeatures.size, "change")}, ${storage}; ${total} in all. Not saved yet.`
    : `Saved ${total} to verdicts.toml in your downloads.`;
  selectOne("#overrides").hidden = !pendingFeatures.size;
  selectOne("#overrides [role=status]").textContent = status;
  if (selectOne("#load-status")) selectOne("#load-status").textContent = message;
}

function readForm() {
  const concept = selectOne("#concept").value;
  const isBehaviour = verdictsByConcept.get(concept) === "behaviour";
  selectOne("#security-label").hidden = !isBehaviour;
  const bears_on_security = isBehaviour ? JSON.parse(selectOne("#security").value || "null") : null;
  return { feature: currentFinding.feature, concept, reason: selectOne("#reason").value, bears_on_security };
}

function fillForm(finding) {
  currentFinding = finding;
  loadState();
  const override = getOverrides().get(finding.feature);
  const entry = state.drafts.get(finding.feature) ?? override ?? finding;
  selectOne("#concept").value = entry.concept;
  selectOne("#security").value = String(entry.bears_on_security ?? "");
  selectOne("#reason").value = entry.reason ?? "";
  selectOne("#remove").hidden = !override;
  readForm();
}

function commitEdit(entry) {
  updateState(({ edits, drafts }) => {
    edits.set(currentFinding.feature, entry);
    drafts.delete(currentFinding.feature);
  });
  renderOverrides();
  selectOne("#panel").close();
}

async function loadVerdictFile(file) {
  try {
    const source = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    const entries = parseVerdictFile(source, verdictsByConcept);
    updateState(({ edits }) => entries.forEach((entry) => edits.set(entry.feature, entry)));
    renderOverrides(`Loaded ${formatCount(entries.length, "override")} from ${file.name}.`);
  } catch (error) {
    renderOverrides(`Cannot load ${file.name}: ${error.message}.`);
  }
}

selectOne("#override-form").oninput = () => updateState(({ drafts }) => drafts.set(currentFinding.feature, readForm()));
selectOne("#remove").onclick = () => commitEdit(null);
selectOne("#override").onclick = () => {
  selectOne("#reason").value = selectOne("#reason").value.trim();
  if (selectOne("#reason").reportValidity()) commitEdit(readForm());
};
selectOne("#save").onclick = () => {
  updateState((latest) => { latest.savedFile = formatOverrides(); });
  const href = URL.createObjectURL(new Blob([state.savedFile], { type: "application/toml" }));
  createElement("a", { href, download: "verdicts.toml" }).click();
  renderOverrides();
};
selectOne("#discard").onclick = () => {
  if (hasUnsavedEdits() && !confirm("Discard the changes that you have not saved?")) return;
  updateState(({ edits }) => edits.clear());
  renderOverrides();
};
selectOne("#load")?.addEventListener("change", async ({ target }) => {
  if (target.files.length) await loadVerdictFile(target.files[0]);
  target.value = "";
});
addEventListener("storage", () => { loadState(); renderOverrides(); });
addEventListener("beforeunload", (event) => !isStorageAvailable && hasUnsavedEdits() && event.preventDefault());
loadState();
renderOverrides();
