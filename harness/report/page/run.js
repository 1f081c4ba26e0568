// The figures of a check or a diff: by module through the model, and by step through the run.

const data = JSON.parse(byId("data").textContent);

// Up to this many modules, a table is easier to read than a plot.
const mostInTable = 24;

// Ordinary rounding to bf16 stays below this.
const leastNotableError = 0.01;

const percentText = (share) => (share === undefined ? "–" : `${numberText(100 * share, share < 1 ? 2 : 3)}%`);
const bitsText = (bits) => (bits === undefined ? "–" : bits.toFixed(1));

// Each figure has two quantities of a module.
const depthFigures = [
  { title: `Error against ${data.reference}`, text: percentText, tick: percentText,
    quantities: [["output", "output", "Error of the output"], ["gradient", "gradients", "Error of the gradients"]] },
  { title: "Headroom, in bits below overflow", text: bitsText,
    quantities: [["forward", "forward", "Bits to overflow, forward"], ["backward", "backward", "Bits to overflow, backward"]] },
].map(({ quantities, ...figure }) => ({
  ...figure,
  lines: quantities
    .map(([key, label, heading], index) => ({
      name: index === 0 ? "run" : "second", label, heading,
      values: data.modules.map((module) => module[key] ?? undefined),
    }))
    .filter((line) => line.values.some(Number.isFinite)),
})).filter((figure) => figure.lines.length > 0);

function moduleTable() {
  const columns = depthFigures.flatMap(({ lines, text }) => {
    const most = lines.flatMap((line) => line.values).reduce((a, b) => (b > a ? b : a), 0);
    return lines.map((line) => ({ ...line, text, most }));
  });
  const entry = ({ name, values, text, most }, index) =>
    html("td", {}, text(values[index]),
      values[index] > 0 && html("span", { class: `bar ${name}`, style: `width: ${(100 * values[index]) / most}%` }));
  return html("table", {},
    html("thead", {}, html("tr", {},
      html("th", { scope: "col" }, "Module"), columns.map(({ heading }) => html("th", { scope: "col" }, heading)))),
    html("tbody", {}, data.modules.map((module, index) =>
      html("tr", { class: module.marked && "marked" },
        html("th", { scope: "row" }, breakable(module.name)), columns.map((column) => entry(column, index))))));
}

// The module whose output's error is furthest above all that came before.
function largestRise() {
  let [peak, best] = [0, undefined];
  data.modules.forEach(({ output }, index) => {
    if (output - peak > (best?.rise ?? 0)) best = { index, rise: output - peak, from: peak, to: output };
    peak = Math.max(peak, output);
  });
  return best;
}

// The first module of each numbered block, as "layers.7", and no more than fit.
function blockTicks(most) {
  const blocks = groupedBy([...data.modules.keys()], (index) => data.modules[index].name.match(/[^.]+\.\d+(?=\.|$)/)?.[0]);
  const ticks = [...blocks].filter(([name]) => name).map(([label, [at]]) => ({ at, label }));
  let free = 0;
  return ticks.filter(({ at }) => at >= free && at < data.modules.length * (1 - 0.4 / most) && (free = at + data.modules.length / most));
}

function depthPlots(width, start) {
  const events = data.modules.flatMap((module, step) => (module.marked ? [{ name: "first-bad", step }] : []));
  const steps = data.modules.length;
  const ticks = blockTicks(Math.floor(width / 90));
  const [scrubber, plots] = scrubbed("module", "Module", steps, events[0]?.step ?? start,
    (index) => breakable(data.modules[index].name),
    (onStep) => depthFigures.map((figure) => plot({ ...figure, events, steps, width, ticks, onStep, by: "module" })));
  return [
    plots.map((node, index) => [node, legend([
      depthFigures[index].lines.map(lineKey), events.length > 0 && eventKey("first-bad", data.moduleMark)])]),
    scrubber,
  ];
}

function depthSection(width) {
  if (depthFigures.length === 0) return null;
  const rise = largestRise();
  const count = data.modules.length;
  const table = html("details", { toggle: () => table.children.length === 1 && table.append(moduleTable()) },
    html("summary", {}, `All ${counted(count, "module")}`));
  return html("section", { id: "depth" },
    html("h2", {}, "Through the model"),
    html("p", {}, `Errors are against ${data.reference}, and modules in the order of the forward pass. `,
      rise?.to >= leastNotableError && ["The error rises most in ", html("code", {}, breakable(data.modules[rise.index].name)),
               `, from ${percentText(rise.from)} to ${percentText(rise.to)}.`]),
    count <= mostInTable ? moduleTable() : [depthPlots(width, rise?.index ?? 0), table]);
}

function stepSection(width) {
  const first = Math.min(...data.runs.map((run) => run.first));
  const seriesOf = (run, key) => Array(run.first - first).fill(undefined).concat(parseSeries(run[key]));
  const linesOf = (key) =>
    data.runs.filter((run) => run[key]).map((run) => ({ name: run.name, label: run.label, values: seriesOf(run, key) })).reverse();
  const varies = (line) => new Set(line.values.filter((value) => value !== undefined)).size > 1;
  const figures = [["loss", "Loss"], ["norm", "Gradient norm"], ["scale", "Loss scale"]]
    .map(([key, title]) => ({ title, lines: linesOf(key), isLossScale: key === "scale" }))
    .filter(({ lines, isLossScale }) => lines.some((line) => (isLossScale ? varies(line) : line.values.some(Number.isFinite))));
  const steps = Math.max(0, ...figures.flatMap(({ lines }) => lines.map((line) => line.values.length)));
  if (steps < 2) return null;

  const skipped = seriesOf(data.runs[0], "skipped");
  const events = data.mark && data.mark.step - first < steps ? [{ name: "first-bad", step: Math.max(0, data.mark.step - first) }] : [];
  const ticks = roundValues(first, first + steps - 0.5, 6, 1).map((step) => ({ at: step - first, label: String(step) }));
  const [scrubber, plots] = scrubbed("step", "Step", steps, events[0]?.step ?? steps - 1,
    (step) => `${first + step}${skipped[step] ? ", skipped" : ""}`,
    (onStep) => figures.map((figure) => plot({ ...figure, skipped, events, steps, width, ticks, onStep })));
  const isBad = (value) => value !== undefined && !Number.isFinite(value);
  return html("section", { id: "steps" },
    html("h2", {}, "Through the run"),
    legend([
      data.runs.map(lineKey),
      figures.some(({ lines }) => lines.some((line) => line.values.some(isBad))) && nonfiniteKey(),
      skipped.some(Boolean) && skippedKey(),
      events.map(() => eventKey("first-bad", `${data.mark.label}: step ${data.mark.step}`)),
    ]),
    plots, scrubber);
}

// The first drawing decides whether the figures get a column of their own, and so their width.
let drawnWidth;
function draw() {
  const figures = byId("figures");
  for (let pass = 0; pass < 2 && figures.clientWidth !== drawnWidth; ++pass) {
    drawnWidth = figures.clientWidth;
    setChildren(figures, depthSection(drawnWidth || 480), stepSection(drawnWidth || 480));
  }
}
addEventListener("resize", draw);
draw();
