// The page's state, and the handlers for keys and clicks.

import {
  $, createElement, createNodeName, formatPercent, renderEvidence, renderExportPreview, renderText, renderTree,
  scrollToSelection,
} from "./render.js";

const FLAG_MESSAGES = {
  empty: "The text is empty, so no label is suggested.",
  foreign: "The text is not in the training language, so no label is suggested.",
  unfamiliar: "The text is unlike the training data, so no label is suggested.",
};
// The number of sidebar entries rendered on each side of the current one.
const SIDEBAR_WINDOW = 100;
const DEBOUNCE_MS = 60;

// The sidebar's entries and the index of the current one, by tab. The audit is fetched on first use.
const entriesByTab = { queue: [], audit: null };
const indexByTab = {};
let activeTab; // "queue", "audit" or "paste"
let currentDocument; // The server's view of a document. Pasted text has `input` instead of `key`.
let selectedLabel;
let finishedKeys = new Set();
let evidenceByLabel = {};
let isFetchingEvidence = false;
let undoStack = [];
let searchResults = [];
let searchIndex = 0;
let actionQueue = Promise.resolve();
let debounceTimer;

// Sends a POST request if there is a `body`, otherwise a GET request.
async function fetchJson(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("Cannot connect to the server. Check that `hdlflow review` is still running.");
  });
  const content = await response.json().catch(() => ({ message: "Internal server error." }));
  if (!response.ok) throw new Error(content.message);
  return content;
}

const fetchDocumentJson = (route = "", body) => fetchJson(`documents/${currentDocument.key}${route}`, body);

function showNotice(message, isError = false) {
  Object.assign($("notice"), { textContent: message, hidden: !message, className: isError ? "error" : "" });
}

// Actions run one at a time, so that a fast key sequence applies to the intended document and row.
const serialize = (action) => (...args) => {
  actionQueue = actionQueue.then(() => action(...args)).catch((error) => showNotice(`Action failed. ${error.message}`, true));
};

const getRows = () => currentDocument?.rows ?? [];
const getSelectedIndex = () => getRows().findIndex((row) => row.label === selectedLabel);
const getDecisions = ({ rows }) => Object.fromEntries(rows.map((row) => [row.label, row.decision]));
// An audit entry has the columns of the audit table, where the decision is named `verdict`.
const isFinished = (entry) => (entry.finding ? Boolean(entry.verdict) : finishedKeys.has(entry.key));

function renderTextAndEvidence() {
  renderText(currentDocument?.parts ?? {}, evidenceByLabel[selectedLabel]);
  renderEvidence(getRows()[getSelectedIndex()], evidenceByLabel[selectedLabel]);
}

function renderDocument() {
  document.body.classList.toggle("no-document", !currentDocument);
  Object.assign($("flag"), { textContent: FLAG_MESSAGES[currentDocument?.flag] ?? "", hidden: !currentDocument?.flag });
  renderTextAndEvidence();
  renderTree(getRows(), selectedLabel, serialize(selectLabel), serialize(applyDecision));
  if (currentDocument?.key) renderExportPreview(currentDocument);
}

function formatPosition(entries, index) {
  if (activeTab === "paste") return "";
  if (!entries.length) return "The audit has no findings. It only covers documents that have labels.";
  return `${index + 1} of ${entries.length} · ${currentDocument.id}${finishedKeys.has(currentDocument.key) ? " · done" : ""}`;
}

function renderSidebar() {
  const entries = entriesByTab[activeTab] ?? [];
  const index = indexByTab[activeTab];
  const start = Math.max(0, index - SIDEBAR_WINDOW);
  $("progress").textContent = `${finishedKeys.size} of ${entriesByTab.queue.length} done`;
  $("position").textContent = formatPosition(entries, index);
  $("entries").replaceChildren(...entries.slice(start, index + SIDEBAR_WINDOW).map((entry, offset) => {
    const note = entry.finding ? `${entry.label} may be ${entry.finding}` : entry.flag || `${formatPercent(entry.expected_f1)} expected F1`;
    return createElement("li", {
      class: isFinished(entry) ? "finished" : "",
      "aria-selected": start + offset === index,
      onclick: serialize(() => openEntry(start + offset)),
    }, createElement("span", {}, entry.title), createElement("small", {}, isFinished(entry) ? `✓ ${note}` : note));
  }));
  scrollToSelection($("entries"));
}

// Evidence requires many predictions, so it is fetched after the labels, one request at a time.
async function loadEvidence() {
  // The response belongs to this document's cache, even if another document is open by then.
  const cache = evidenceByLabel;
  const labels = getRows().map((row) => row.label).filter((label) => !cache[label]);
  if (isFetchingEvidence || !labels.length) return;
  isFetchingEvidence = true;
  try {
    const path = currentDocument.key ? `documents/${currentDocument.key}` : "text";
    Object.assign(cache, await fetchJson(`${path}/evidence`, { labels, ...currentDocument.input }));
    renderTextAndEvidence();
  } catch (error) {
    return showNotice(error.message, true);
  } finally {
    isFetchingEvidence = false;
  }
  loadEvidence();
}

function showDocument(view, label) {
  if (!view?.key || view.key !== currentDocument?.key) {
    evidenceByLabel = {};
    undoStack = [];
  }
  currentDocument = view;
  const defaultRow = getRows().find((row) => row.listed && (!view.flag || row.in_source || row.decision));
  selectedLabel = (getRows().find((row) => row.label === label) ?? defaultRow)?.label;
  for (const entry of entriesByTab.audit ?? []) {
    if (entry.key === view?.key) entry.verdict = getDecisions(view)[entry.label];
  }
  renderDocument();
  loadEvidence();
}

function selectLabel(label) {
  selectedLabel = label;
  renderDocument();
}

function moveSelection(step) {
  const row = getRows()[getSelectedIndex() + step];
  if (row) selectLabel(row.label);
  scrollToSelection($("tree"));
}

async function openEntry(index) {
  const entry = entriesByTab[activeTab][index];
  if (!entry) return;
  showDocument(await fetchJson(`documents/${entry.key}`), entry.label);
  indexByTab[activeTab] = index;
  history.replaceState(null, "", `#${activeTab}/${entry.key}`);
  renderSidebar();
  for (const container of [document.querySelector("article"), $("labels"), window]) container.scrollTo(0, 0);
}

async function applyDecision(labels, decision, labelToSelect = labels[0]) {
  const before = getDecisions(await fetchDocumentJson());
  showDocument(await fetchDocumentJson("/decision", { labels, decision }), labelToSelect);
  const after = getDecisions(currentDocument);
  const previous = Object.keys({ ...before, ...after })
    .map((label) => [label, before[label] ?? null])
    .filter(([label, previousDecision]) => previousDecision !== (after[label] ?? null));
  if (previous.length) undoStack.push({ label: labelToSelect, decisions: Object.fromEntries(previous) });
  showNotice("");
  renderSidebar();
}

async function undoDecision() {
  if (!undoStack.length) return showNotice("There is nothing to undo on this document. Press c to clear a label.");
  const { label, decisions } = undoStack.at(-1);
  showDocument(await fetchDocumentJson("/restore", decisions), label);
  undoStack.pop();
  renderSidebar();
}

async function applyDecisionAndAdvance(decision) {
  if (!selectedLabel) return;
  await applyDecision([selectedLabel], decision);
  const nextRow = getRows().slice(getSelectedIndex() + 1).find((row) => row.listed && !row.decision);
  selectLabel(nextRow?.label ?? selectedLabel);
  scrollToSelection($("tree"));
}

function acceptSuggestions() {
  const labels = getRows().filter((row) => row.suggested && !row.decision).map((row) => row.label);
  return applyDecision(labels, "accepted", selectedLabel);
}

async function setFinished(finished) {
  // An audit entry is finished once its label has a decision; its document may have other findings.
  if (activeTab === "queue") finishedKeys = new Set(await fetchDocumentJson("/finished", { finished }));
  renderSidebar();
  if (!finished) return;
  const entries = entriesByTab[activeTab];
  let nextIndex = entries.findIndex((entry, index) => index > indexByTab[activeTab] && !isFinished(entry));
  if (nextIndex < 0) nextIndex = entries.findIndex((entry) => !isFinished(entry));
  if (nextIndex < 0) showNotice("Every entry in this list is done. Press e to export.");
  await openEntry(nextIndex);
}

async function switchTab(tab, key) {
  if (tab !== "paste" && !entriesByTab.queue.length) return;
  if (tab === "audit") entriesByTab.audit ??= await fetchJson("audit");
  activeTab = tab;
  document.body.classList.toggle("paste", tab === "paste");
  for (const button of document.querySelectorAll("nav button")) {
    button.setAttribute("aria-current", button.dataset.tab === tab);
  }
  showDocument(null);
  if (tab === "paste") {
    $("title").focus();
    await suggestLabels();
  } else {
    $("tree").focus();
    indexByTab[tab] ??= Math.max(0, entriesByTab[tab].findIndex((entry) => (key ? entry.key === key : !isFinished(entry))));
    await openEntry(indexByTab[tab]);
  }
  renderSidebar();
}

async function suggestLabels() {
  const input = { title: $("title").value, abstract: $("abstract").value };
  if (activeTab !== "paste" || JSON.stringify(input) === JSON.stringify(currentDocument?.input)) return;
  showDocument(input.title.trim() || input.abstract.trim() ? { ...await fetchJson("text", input), input } : null);
  showNotice("");
}

function renderSearchResults() {
  const list = $("search-results");
  list.hidden = !$("query").value.trim();
  $("query").setAttribute("aria-expanded", !list.hidden);
  list.replaceChildren(...searchResults.map((row, index) => createElement("li", {
    role: "option",
    "aria-selected": index === searchIndex,
    onclick: serialize(() => addSearchResult(row)),
  }, createNodeName(row), createElement("small", {}, row.path.join(" › ")))));
  if (!searchResults.length) list.append(createElement("li", { class: "muted" }, "No label matches."));
  scrollToSelection(list);
}

async function searchNodes(query) {
  searchResults = await fetchDocumentJson(`/search?${new URLSearchParams({ query })}`);
  searchIndex = 0;
  renderSearchResults();
}

function clearSearchResults() {
  searchResults = [];
  renderSearchResults();
  scrollToSelection($("tree"));
}

async function addSearchResult(row) {
  if (row) await applyDecision([row.label], "accepted");
  else showNotice("No label matched, so none was added.", true);
  clearSearchResults();
}

function moveSearchSelection(step) {
  searchIndex = Math.max(0, Math.min(searchResults.length - 1, searchIndex + step));
  renderSearchResults();
}

const exportDecisions = async () => showNotice((await fetchJson("export", {})).message);

const TAB_KEYS = { 1: () => switchTab("queue"), 2: () => switchTab("audit"), 3: () => switchTab("paste") };
const SELECTION_KEYS = {
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
};
const REVIEW_KEYS = {
  a: () => applyDecisionAndAdvance("accepted"),
  r: () => applyDecisionAndAdvance("rejected"),
  c: () => selectedLabel && applyDecision([selectedLabel], null),
  u: undoDecision,
  s: acceptSuggestions,
  o: () => setFinished(false),
  n: () => openEntry(indexByTab[activeTab] + 1),
  p: () => openEntry(indexByTab[activeTab] - 1),
  e: exportDecisions,
  Enter: () => setFinished(true),
};
const SEARCH_KEYS = {
  ArrowDown: () => moveSearchSelection(1),
  ArrowUp: () => moveSearchSelection(-1),
  Enter: () => addSearchResult(searchResults[searchIndex]),
  Escape: clearSearchResults,
};

document.addEventListener("keydown", (event) => {
  const { target } = event;
  const hasModifier = event.ctrlKey || event.metaKey;
  if ((hasModifier && event.key !== "z") || event.altKey || event.isComposing) return;
  const key = hasModifier ? "u" : event.key;
  let action;
  if (target === $("query")) {
    action = SEARCH_KEYS[key];
    if (key === "Enter" || key === "Escape") {
      target.value = "";
      $("tree").focus();
    }
  } else if (target.matches("input, textarea")) {
    if (key === "Escape") target.blur();
  } else if (/^[/\p{Lu}]$/u.test(key) && currentDocument?.key) {
    // An uppercase letter is the start of a label id, so it is typed into the search field.
    if (key === "/") event.preventDefault();
    $("query").focus();
  } else if (!(key === "Enter" && target.matches("button:focus-visible"))) {
    // Auto-repeat may navigate, but must not apply decisions to a whole queue.
    const canReview = currentDocument?.key && (!event.repeat || key === "n" || key === "p");
    action = TAB_KEYS[key] || (currentDocument && SELECTION_KEYS[key]) || (canReview && REVIEW_KEYS[key]);
  }
  if (!action) return;
  event.preventDefault();
  serialize(action)();
});

$("paste-form").oninput = () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(serialize(suggestLabels), DEBOUNCE_MS);
};
$("paste-form").onsubmit = (event) => event.preventDefault();
$("query").oninput = () => serialize(searchNodes)($("query").value);
$("finish").onclick = serialize(() => setFinished(true).then(() => $("tree").focus()));
$("export").onclick = serialize(() => exportDecisions().then(() => $("tree").focus()));
for (const button of document.querySelectorAll("nav button")) {
  button.onclick = serialize(() => switchTab(button.dataset.tab));
}

// Reload the decisions, which another browser tab may have changed.
window.onfocus = serialize(async () => {
  if (!currentDocument?.key) return;
  finishedKeys = new Set(await fetchJson("finished"));
  showDocument(await fetchDocumentJson(), selectedLabel);
  renderSidebar();
});

async function initializePage() {
  const metadata = await fetchJson("about");
  $("metadata").textContent = [metadata.data, metadata.model].filter(Boolean).join(" · ");
  $("warning").textContent = metadata.warning ?? "";
  document.body.classList.toggle("no-data", !metadata.data);
  if (!metadata.data) return switchTab("paste");
  entriesByTab.queue = await fetchJson("queue");
  finishedKeys = new Set(await fetchJson("finished"));
  const [tab, key] = location.hash.slice(1).split("/");
  await switchTab(tab === "audit" ? tab : "queue", key);
}

serialize(initializePage)();
