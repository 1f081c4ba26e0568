// What comes ahead of the matrix: the verdict, the changes, the problems and the failures.

// Shows the first few items, and more on request.
function shortList(items, draw, first = 5) {
  const list = html("ul", {}, items.slice(0, first).map(draw));
  const more = html("button", { type: "button", class: "more" });
  const update = () => {
    const left = items.length - list.children.length;
    more.hidden = left === 0;
    more.textContent = `Show more (${left.toLocaleString("en")} left)`;
  };
  more.addEventListener("click", () => {
    const shown = list.children.length;
    fill(list, {}, items.slice(shown, shown + 200).map(draw));
    update();
    list.children[shown].querySelector("a")?.focus();
  });
  update();
  return [list, more];
}

function cellLine(id, remark) {
  const cell = cells.get(id);
  return html("li", { class: "cell-line" },
    cell ? html("a", { href: `#${id}` }, breakable(id)) : html("code", {}, breakable(id)),
    html("span", { class: "faint" }, remark));
}

function changesSection({ environment, cells: changed }) {
  return html("section", { id: "changes" },
    html("h2", {}, "Since the baseline"),
    environment.length > 0 && html("p", {}, `Environment: ${environment.join("; ")}`),
    changed.length === 0 && html("p", {}, "No cell changed."),
    [...groupedBy(changed, (change) => change.label)].map(([label, own], index) =>
      html("details", { open: index === 0 && "" },
        html("summary", {}, `${label}: ${counted(own.length, "cell")}`),
        shortList(own, (change) => cellLine(change.id, change.detail)))));
}

function failureLine(cell) {
  const line = cellLine(cell.id, `${cell.reproducible === false ? "flaky: " : ""}${cell.reasons?.[0] ?? ""}`);
  line.prepend(badgeOf(cell.state));
  return line;
}

function drawOverview() {
  const verdict = report.passed ? "✓ passed" : "✕ failed";
  document.title = `${verdict}: amp_regress report`;
  fill(byId("verdict"), { class: `badge ${report.passed ? "healthy" : "regression"}` }, [verdict]);
  byId("counts").append(report.counts);
  setChildren(byId("facts"), report.facts.filter(Boolean).map((fact) => html("li", {}, fact)));

  const failures = report.cells.filter((cell) => cell.failed);
  setChildren(byId("overview"),
    report.baseline && changesSection(report.baseline),
    report.problems.length > 0 &&
      html("section", { id: "problems", class: "bad" },
        html("h2", {}, counted(report.problems.length, "problem")),
        shortList(report.problems, (text) => html("li", { class: "problem" }, text))),
    failures.length > 0 &&
      html("section", { id: "failures", class: "bad" },
        html("h2", {}, counted(failures.length, "failed cell")),
        shortList(failures, failureLine)));
}

