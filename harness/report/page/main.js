// The filters, the keys and the address, which names the open cell.

const panel = byId("detail");
const panelCoversPage = matchMedia("(max-width: 999px)");
const chosenStates = new Set();
let opener;

// Beyond this many cells, only the scenarios that have a failure start unfolded.
const mostUnfolded = 2000;

function applyFilters() {
  const filter = {
    words: byId("search").value.toLowerCase().split(/\s+/).filter(Boolean),
    states: chosenStates,
    device: byId("device").value,
    precision: byId("precision").value,
    changed: byId("changed").checked,
  };
  const shown = matchingCells(filter);
  view.scenarios = groupedBy(shown, (cell) => cell.scenario);
  view.columns = report.devices.filter((device) => deviceMatches(filter, device));
  view.folded.clear();
  let room = mostUnfolded;
  for (const [name, own] of shown.length > mostUnfolded ? view.scenarios : []) {
    if (own.length <= room && own.some((cell) => cell.failed)) room -= own.length;
    else view.folded.add(name);
  }
  drawMatrix();
  labelFoldButton();
  const total = counted(report.cells.length, "cell");
  byId("shown").value =
    shown.length === report.cells.length ? total : `${shown.length.toLocaleString("en")} of ${total}`;
  byId("nothing").hidden = shown.length > 0;
  byId("nothing").textContent = cells.size > 0 ? "No cell matches the filters." : "There are no cells.";
}

function labelFoldButton() {
  byId("fold").textContent = view.folded.size > 0 ? "Unfold all" : "Fold all";
}

function stateButton(name, count) {
  const button = html("button", { type: "button", "data-state": name, "aria-pressed": "false",
                                  class: count === 0 && "none" },
    badgeOf(name), count.toLocaleString("en"));
  button.addEventListener("click", () => {
    if (!chosenStates.delete(name)) chosenStates.add(name);
    button.setAttribute("aria-pressed", chosenStates.has(name));
    applyFilters();
  });
  return button;
}

function drawFilters() {
  const byState = groupedBy(report.cells, (cell) => cell.state);
  setChildren(byId("states"),
    [...states.keys()].filter((name) => name !== "not_judged" || byState.has(name))
      .map((name) => stateButton(name, byState.get(name)?.length ?? 0)));
  const option = (value, label = value) => html("option", { value }, label);
  setChildren(byId("device"), option("", "All GPUs"), option("(real GPU)", "Real GPUs"),
    option("(emulated)", "Emulated GPUs"), [...devices.keys()].map((name) => option(name)));
  setChildren(byId("precision"), option("", "All precisions"), precisionOrder.map((name) => option(name)));
  byId("changed-label").hidden = !report.baseline;
}

// With no cell, closes the panel.
function showCell(cell) {
  view.opened = cell;
  panel.hidden = !cell;
  document.body.classList.toggle("with-detail", Boolean(cell));
  byId("main").inert = Boolean(cell) && panelCoversPage.matches;
  fitMatrix();
  matrix.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  if (!cell) return;
  entryOf(cell)?.setAttribute("aria-selected", "true");
  drawDetail(panel, cell, closeCell);
}

function setAddress(cell) {
  try {
    history.replaceState(null, "", cell ? `#${cell.id}` : location.href.split("#")[0]);
  } catch {
    // A sandboxed frame may not change its address, and the page works without.
  }
}

function openCell(cell, from) {
  if (view.folded.has(cell.scenario)) setFolded(cell.scenario, false);
  labelFoldButton();
  opener = from;
  showCell(cell);
  setAddress(cell);
  panel.scrollTop = 0;
  // The panel makes the page narrower, which moves its rows.
  from?.scrollIntoView({ block: "nearest" });
}

function closeCell() {
  const target = opener?.isConnected ? opener : entryOf(view.opened);
  showCell(undefined);
  setAddress(undefined);
  target?.focus();
}

function activate(entry, byKey) {
  if (entry.dataset.cell) {
    openCell(cells.get(entry.dataset.cell), entry);
    if (byKey || panelCoversPage.matches) panel.focus();
  } else if (entry.parentElement.matches(".scenario")) {
    const [name, column] = [entry.closest("tbody").dataset.scenario, entry.cellIndex];
    setFolded(name, !view.folded.has(name)).rows[0].cells[column].focus();
    labelFoldButton();
  }
}

function followAddress() {
  const cell = cells.get(location.hash.slice(1));
  if (!cell) return showCell(undefined);
  openCell(cell);
  entryOf(cell)?.scrollIntoView({ block: "nearest" });
  panel.focus();
}

matrix.addEventListener("focusin", (event) => setTabStop(event.target));
matrix.addEventListener("click", (event) => {
  const entry = event.target.closest("[tabindex]");
  if (entry) activate(entry, false);
});
matrix.addEventListener("keydown", (event) => {
  if (event.altKey || event.metaKey) return;
  const next = entryAfterKey(event.target, event);
  if (next) {
    next.focus();
    if (view.opened && next.dataset.cell) openCell(cells.get(next.dataset.cell), next);
  } else if (event.key === "Enter" || event.key === " ") {
    activate(event.target, true);
  } else {
    return;
  }
  event.preventDefault();
});
byId("overview").addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  openCell(cells.get(link.hash.slice(1)), link);
  panel.focus();
});
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("search").addEventListener("input", applyFilters);
for (const id of ["device", "precision", "changed"]) byId(id).addEventListener("change", applyFilters);
byId("fold").addEventListener("click", () => {
  view.folded = new Set(view.folded.size > 0 ? [] : view.scenarios.keys());
  drawMatrix();
  labelFoldButton();
});
addEventListener("keydown", (event) => {
  if (event.target === byId("search")) return;
  if (event.key === "Escape" && view.opened) closeCell();
  if (event.key === "/" && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    byId("search").focus();
  }
});
addEventListener("hashchange", followAddress);

// A phone's address bar changes the height all the time, and only the width matters.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) showCell(view.opened);
  drawnWidth = innerWidth;
});

drawOverview();
drawFilters();
applyFilters();
followAddress();
