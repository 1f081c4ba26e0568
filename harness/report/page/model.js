// The report that html.cpp wrote, and which of its cells the filters let through.

const report = JSON.parse(byId("data").textContent);
const states = new Map(report.states.map((state) => [state.name, state]));
const devices = new Map(report.devices.map((device) => [device.name, device]));
const sources = new Map(Object.entries(report.sources));
const changes = new Map(report.baseline?.cells.map((change) => [change.id, change]));
const cells = new Map(report.cells.map((cell) => [cell.id, cell]));

for (const cell of report.cells) {
  [cell.scenario, cell.device, cell.precision, cell.guard, cell.scaler] = cell.id.split("/");
  cell.setting = `${cell.precision}/${cell.guard}/${cell.scaler}`;
  cell.failed = cell.state === "regression" || cell.state === "no_longer_reproduces";
  cell.emulated = devices.get(cell.device).emulated;
}

const kindOf = (item) => (item.emulated ? "emulated" : "real GPU");

// As --filter matches: the whole name, with * for any run of letters and ? for one.
function globMatches(glob, name) {
  let [g, n, star, resume] = [0, 0, -1, 0];
  while (n < name.length) {
    if (glob[g] === "*") [star, resume, g] = [g, n, g + 1];
    else if (glob[g] === "?" || glob[g] === name[n]) [g, n] = [g + 1, n + 1];
    else if (star >= 0) [g, n] = [star + 1, ++resume];
    else return false;
  }
  return /^\**$/.test(glob.slice(g));
}

function wordMatches(word, cell) {
  if (/[*?]/.test(word)) return globMatches(word, cell.id);
  return cell.id.includes(word) || (cell.outcome ?? "").includes(word);
}

// `filter.device` is empty, a device's name, or a kind from kindOf in brackets.
function deviceMatches(filter, device) {
  return ["", device.name, `(${kindOf(device)})`].includes(filter.device);
}

function matchingCells(filter) {
  return report.cells.filter(
    (cell) =>
      (filter.states.size === 0 || filter.states.has(cell.state)) &&
      (filter.precision === "" || cell.precision === filter.precision) &&
      (!filter.changed || changes.has(cell.id)) &&
      deviceMatches(filter, devices.get(cell.device)) &&
      filter.words.every((word) => wordMatches(word, cell)),
  );
}

function markOf(name) {
  return html("span", { class: "mark", "aria-hidden": "true" }, states.get(name).mark);
}

function badgeOf(name) {
  return html("span", { class: `badge ${name}` }, markOf(name), states.get(name).label);
}

