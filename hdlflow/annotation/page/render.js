// DOM construction. User text is only ever inserted as text nodes.

const MAX_INDENT_DEPTH = 8;

export const $ = (id) => document.getElementById(id);

export function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

export function formatPercent(fraction) {
  if (fraction < 0.005) return "<1%";
  return fraction >= 0.995 ? ">99%" : `${Math.round(100 * fraction)}%`;
}

const createMutedText = (text) => createElement("span", { class: "muted" }, text);

// The id is omitted if it equals the name, or is a path that ends in it.
export function createNodeName({ label, name, in_source }) {
  const id = !label.endsWith(name) && createElement("b", {}, label);
  const badge = in_source && createElement("span", { class: "badge" }, "in file");
  return createElement("span", { class: "name" }, id, name, badge);
}

// Spans are offsets in code points, whereas strings are indexed by UTF-16 code units.
function highlightSpans(text, spans = []) {
  const codePoints = [...text];
  const children = [];
  let offset = 0;
  for (const [start, end] of spans) {
    if (end <= offset) continue;
    children.push(codePoints.slice(offset, start).join(""));
    children.push(createElement("mark", {}, codePoints.slice(Math.max(start, offset), end).join("")));
    offset = end;
  }
  return [...children, codePoints.slice(offset).join("")];
}

export function renderText(parts, evidence) {
  const blocks = Object.entries(parts).map(([column, text]) =>
    createElement(column === "title" ? "h1" : "p", {}, ...highlightSpans(text, evidence?.spans[column])));
  $("text").replaceChildren(...blocks);
}

function createPhraseList(evidence) {
  if (!evidence) return [createMutedText("Computing evidence…")];
  if (!evidence.phrases.length) return [createMutedText("No single phrase supports this label.")];
  return [createMutedText("Supported by "), ...evidence.phrases.map((phrase) => createElement("mark", {}, phrase))];
}

export function renderEvidence(row, evidence) {
  if (!row) return $("evidence").replaceChildren();
  const path = createMutedText(row.path.map((name) => `${name} › `).join(""));
  const similar = (evidence?.similar ?? []).map((title) => createElement("li", {}, createMutedText("Similar to "), title));
  $("evidence").replaceChildren(
    createElement("p", {}, path, createElement("b", {}, row.name)),
    createElement("p", {}, ...createPhraseList(evidence)),
    createElement("ul", {}, ...similar),
  );
}

export function renderTree(rows, selectedLabel, onSelect, onDecision) {
  const items = rows.map((row) => {
    const createButton = (action, decision, symbol) => createElement("button", {
      class: `${action} review-only`,
      tabindex: -1,
      title: action,
      "aria-label": `${action} ${row.label}`,
      "aria-pressed": row.decision === decision,
      onclick: () => onDecision([row.label], row.decision === decision ? null : decision),
    }, symbol);
    const probability = createElement("span", { class: "probability" }, row.unseen ? "unseen" : formatPercent(row.probability));
    probability.style.setProperty("--fill", `${100 * row.probability}%`);
    const item = createElement("li", {
      role: "treeitem",
      class: [row.listed && "listed", row.suggested && "suggested", row.decision].filter(Boolean).join(" "),
      "aria-level": row.path.length + 1,
      "aria-selected": row.label === selectedLabel,
      "data-label": row.label,
      onclick: () => onSelect(row.label),
    }, createNodeName(row), probability, createButton("accept", "accepted", "✓"), createButton("reject", "rejected", "✕"));
    item.style.setProperty("--depth", Math.min(row.path.length, MAX_INDENT_DEPTH));
    return item;
  });
  $("tree").replaceChildren(...items);
}

export function renderExportPreview({ rows, unknown_labels }) {
  const exportedRows = rows.filter((row) => row.decision === "accepted" || (row.in_source && !row.decision));
  const labels = [...exportedRows.map((row) => row.label), ...unknown_labels.map((label) => `${label} (unknown)`)];
  $("export-preview").replaceChildren(createMutedText("Will be exported: "), labels.join(", ") || "no labels");
}

export function scrollToSelection(list) {
  // On a narrow screen the sidebar is below the document, and the window must not scroll to it.
  if (list.id !== "entries" || list.parentElement.scrollHeight > list.parentElement.clientHeight) {
    list.querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest" });
  }
}
