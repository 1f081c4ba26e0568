// The panel of one cell.

function firstBadStep(run) {
  const steps = [run.badGrad, run.badLoss].filter((step) => step !== null);
  return steps.length > 0 ? Math.min(...steps) : undefined;
}

function legendOf(names, hasSkips, events) {
  const labels = { run: "this run", golden: "golden", control: "control (fp32)" };
  return legend([
    [...names].reverse().map((name) => lineKey({ name, label: labels[name] })),
    nonfiniteKey(),
    hasSkips && skippedKey(),
    events.map((event) => eventKey(event.name, `${event.label}: ${event.step}`)),
  ]);
}

function plotsOf(run, width) {
  if (run?.own === undefined || run.steps === 0) {
    const why = run?.steps ? "The folder did not hold this cell's trace." : "No step was recorded.";
    return html("p", { class: "faint" }, why);
  }
  const curves = Object.entries({ golden: run.golden, control: run.control, run: run.own })
    .filter(([, index]) => index !== undefined)
    .map(([name, index]) => ({ name, series: report.shared[index] }));
  const linesOf = (key) => curves.map(({ name, series }) => ({ name, values: parseSeries(series[key]) }));
  const steps = Math.max(...linesOf("loss").map((line) => line.values.length));
  const skipped = parseSeries(report.shared[run.own].skipped);
  const events = [
    { name: "first-bad", label: "first bad step", step: firstBadStep(run) },
    { name: "leaves-golden", label: "first differs from golden", step: run.leavesGolden },
  ].filter((event) => event.step < steps);

  const quantities = [["loss", "Loss"], ["norm", "Gradient norm"], ["scale", "Loss scale"]];
  if (run.measure) quantities.unshift(["measure", `Judged by: ${run.measure}`]);
  const [scrubber, plots] = scrubbed("step", "Step", steps, events[0]?.step ?? run.steps - 1,
    (step) => `${step}${skipped[step] ? ", skipped" : ""}`,
    (onStep) => quantities.map(([key, title]) =>
      plot({ title, lines: linesOf(key), skipped, events, steps, width, isLossScale: key === "scale", onStep })));
  return [legendOf(curves.map(({ name }) => name), run.skipped > 0, events), plots, scrubber];
}

function commandBox(label, command) {
  // A line would break between the dashes and the name of an option.
  const words = command.split(/(?<= )/);
  const code = html("code", {}, words.map((word) => html("span", {}, word)));
  const button = html("button", { type: "button", "aria-label": `Copy the command: ${label}` }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
  });
  return html("div", { class: "command" }, html("small", {}, label), code, button);
}

function commandsOf(cell) {
  return [
    cell.command && commandBox("run again", cell.command),
    cell.next?.map(([purpose, command]) => commandBox(purpose, command)),
  ];
}

function definitions(pairs) {
  return html("dl", {},
    pairs.filter(([, value]) => value).map(([name, value]) =>
      html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

function factsOf(cell, run) {
  const rerun = { true: "reproducible", false: "flaky" }[cell.reproducible];
  const facts = definitions([
    ["expected", cell.expected],
    ["outcome", cell.outcome],
    ["golden", cell.golden],
    ["resume", cell.resume],
    ["steps", run && `${run.steps}, ${run.skipped} skipped`],
    ["rerun", rerun],
    ["host", cell.host],
    ["card", cell.uuid],
  ]);
  return fill(facts, { class: "facts" }, []);
}

function provenanceOf(cell, run) {
  const source = sources.get(cell.scenario);
  const isAddress = /^https?:\/\//.test(source);
  const entries = (index) => Object.entries(report.shared[index] ?? {});
  return html("details", {}, html("summary", {}, "Source, settings and environment"),
    definitions([
      ["source", isAddress ? html("a", { href: source, rel: "noreferrer" }, source) : source],
      ["digest", run?.digest],
      ...entries(run?.settings),
      ...entries(run?.environment),
    ]));
}

function drawDetail(panel, cell, onClose) {
  const run = report.shared[cell.run];
  const change = changes.get(cell.id);
  const plots = html("div", { id: "plots" });
  setChildren(panel,
    html("header", {},
      html("h2", { id: "detail-title" }, breakable(cell.id)),
      html("button", { id: "close", type: "button", click: onClose }, "Close")),
    html("p", { class: "badges" },
      badgeOf(cell.state),
      html("span", { class: `kind ${cell.emulated ? "emulated" : "real"}` }, kindOf(cell))),
    cell.reasons && html("p", { class: `message ${cell.failed ? "bad" : ""}` }, cell.reasons.join("\n")),
    change && html("p", { class: "message" }, `Since the baseline, ${change.label}: ${change.detail}`),
    cell.notes && html("p", { class: "message" }, cell.notes.join("\n")),
    factsOf(cell, run),
    cell.state !== "skipped" && plots,
    commandsOf(cell),
    provenanceOf(cell, run));
  setChildren(plots, plotsOf(run, plots.clientWidth || 480));
}

