// One quantity of a run, by step or by module, beside what it is compared with.

const frame = { height: 132, left: 52, right: 12, top: 16, bottom: 20 };

// "1 nan 2*3" is [1, NaN, 2, 2, 2].
function parseSeries(text) {
  const values = [];
  for (const word of text ? text.split(" ") : []) {
    const [number, repeats = 1] = word.split("*");
    const value = Number(number.replace("inf", "Infinity"));
    for (let i = 0; i < Number(repeats); ++i) values.push(value);
  }
  return values;
}

function numberText(value, digits = 7) {
  if (value === undefined) return "–";
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  const isPlain = size === 0 || (size >= 1e-3 && size < 10 ** Math.min(digits + 1, 7));
  return isPlain ? String(rounded) : rounded.toExponential().replace("+", "");
}

// Round values from `least` to `most`, about `count` of them.
function roundValues(least, most, count, smallestSpacing = 0) {
  const rough = (most - least) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const spacing = Math.max(smallestSpacing, unit * [1, 2, 5, 10].find((m) => m * unit >= rough));
  const first = Math.ceil(least / spacing);
  return Array.from({ length: count + 1 }, (_, i) => (first + i) * spacing).filter((v) => v <= most);
}

// Logarithmic for a loss scale, and for values that span more than a factor of 100.
function verticalAxis(lines, inPowersOfTwo, tickText) {
  let [least, most, leastPositive] = [Infinity, -Infinity, Infinity];
  for (const value of lines.flatMap((line) => line.values).filter(Number.isFinite)) {
    least = Math.min(least, value);
    most = Math.max(most, value);
    if (value > 0) leastPositive = Math.min(leastPositive, value);
  }
  const isEmpty = least > most;
  if (isEmpty) [least, most] = [0, 1];
  const isLog = least >= 0 && most > 0 && !isEmpty && (inPowersOfTwo || most > 100 * leastPositive);
  const warp = isLog ? (inPowersOfTwo ? Math.log2 : Math.log10) : (value) => value;
  let [low, high] = [warp(isLog ? leastPositive : least), warp(most)];
  const margin = (high - low) * 0.08 || (isLog ? 1 : Math.abs(high) * 0.1 || 1);
  [low, high] = [low - margin, high + margin];

  const span = frame.height - frame.top - frame.bottom;
  // A zero has no logarithm, and lies on the axis.
  const place = (warped) => frame.top + (span * (high - Math.max(warped, low))) / (high - low);
  const label = (tick) => {
    if (tickText) return tickText(isLog ? 10 ** tick : tick);
    if (!isLog) return numberText(tick, high - low < Math.abs(high) * 1e-3 ? 6 : 4);
    if (!inPowersOfTwo) return numberText(10 ** tick, 3);
    return tick >= 0 && tick <= 16 ? String(2 ** tick) : `2^${tick}`;
  };
  const ticks = isEmpty ? [] : roundValues(low, high, 5, isLog ? 1 : 0);
  return {
    isLog,
    y: (value) => place(warp(value)),
    ticks: ticks.map((tick) => ({ y: place(tick), label: label(tick) })),
  };
}

// A gap at each non-finite value, and a dot for a value that has no finite neighbour. It passes
// over a place that has no value at all.
function curve(line, x, y, asStairs) {
  const places = [...line.values.keys()].filter((place) => line.values[place] !== undefined);
  const isDrawn = (index) => Number.isFinite(line.values[places[index]]);
  let [path, dots] = ["", ""];
  places.forEach((place, index) => {
    if (!isDrawn(index)) return;
    const [left, top] = [x(place).toFixed(1), y(line.values[place]).toFixed(1)];
    if (isDrawn(index - 1)) path += asStairs ? `H${left}V${top}` : `L${left} ${top}`;
    else if (isDrawn(index + 1)) path += `M${left} ${top}`;
    else dots += `M${left} ${top}h0`;
  });
  return svg("g", { class: `curve ${line.name}` },
    svg("path", { d: path }), svg("path", { class: "dots", d: dots }));
}

// Where the steps that pass `test` lie, at most one to every `gap` pixels.
function placesOf(values, test, x, gap) {
  const places = [];
  values.forEach((value, step) => {
    if (test(value) && !(x(step) - places.at(-1) < gap)) places.push(x(step));
  });
  return places;
}

// `lines` are drawn in their order. `events` have a step and a name, and `ticks` a label and the
// step that it is `at`. `text` and `tick` put a value into words, for the readout and the axis.
function plot({ title, lines, events, steps, width, isLossScale, onStep, tick, skipped = [], by = "step",
                text = numberText,
                ticks = roundValues(0, steps - 0.5, 6, 1).map((at) => ({ at, label: String(at) })) }) {
  const inner = width - frame.left - frame.right;
  const pitch = inner / steps;
  const x = (step) => frame.left + (step + 0.5) * pitch;
  const axis = verticalAxis(lines, isLossScale, tick);
  const floor = frame.height - frame.bottom;
  const upright = (name, left) =>
    svg("line", { class: name, x1: left, x2: left, y1: frame.top, y2: floor });
  const band = Math.max(pitch, 2);
  const crosses = (line) =>
    placesOf(line.values, (value) => value !== undefined && !Number.isFinite(value), x, 7).map((left) =>
      svg("path", { class: `nonfinite of-${line.name}`, d: `M${left - 3} 5l6 6m0 -6l-6 6` }));

  const cursor = upright("cursor", 0);
  const picture = svg("svg",
    { viewBox: `0 0 ${width} ${frame.height}`, role: "img", "aria-label": `${title} by ${by}` },
    placesOf(skipped, Boolean, x, 1).map((left) =>
      svg("rect", { class: "skipped-step", x: left - band / 2, width: band, y: frame.top,
                    height: floor - frame.top })),
    axis.ticks.map(({ y, label }) => [
      svg("line", { class: "grid", x1: frame.left, x2: frame.left + inner, y1: y, y2: y }),
      svg("text", { x: frame.left - 6, y: y + 3.5, "text-anchor": "end" }, label),
    ]),
    svg("line", { class: "axis", x1: frame.left, x2: frame.left + inner, y1: floor, y2: floor }),
    ticks.map(({ at, label }) => svg("text", { x: x(at), y: frame.height - 5, "text-anchor": "middle" }, label)),
    cursor,
    events.map((event) => upright(event.name, x(event.step))),
    lines.map((line) => [curve(line, x, axis.y, isLossScale), crosses(line)]));
  picture.addEventListener("pointermove", (event) => {
    const box = picture.getBoundingClientRect();
    const left = ((event.clientX - box.left) * width) / box.width;
    onStep(Math.max(0, Math.min(steps - 1, Math.floor((left - frame.left) / pitch))));
  });

  const readout = html("span", { class: "readout" });
  return {
    node: html("figure", {},
      html("figcaption", {},
        html("b", {}, title, axis.isLog && html("small", {}, " log")), readout),
      picture),
    showStep(step) {
      fill(cursor, { x1: x(step), x2: x(step) }, []);
      setChildren(readout, [...lines].reverse().map((line) =>
        html("span", {}, html("small", {}, `${line.label ?? line.name} `), text(line.values[step]))));
    },
  };
}

// A slider that moves the cursor of some plots, and those plots. `nameOf` names a step.
function scrubbed(id, label, steps, start, nameOf, plotsFor) {
  const slider = html("input", { id, type: "range", min: 0, max: steps - 1,
                                 input: () => onStep(slider.valueAsNumber) });
  const position = html("output", { for: id });
  const plots = plotsFor(onStep);
  function onStep(step) {
    slider.value = step;
    setChildren(position, nameOf(step));
    for (const one of plots) one.showStep(step);
  }
  onStep(start);
  return [html("div", { class: "scrubber" }, html("label", { for: id }, label), slider, position),
          plots.map((one) => one.node)];
}

const legend = (keys) => html("ul", { class: "legend" }, keys);
const legendKey = (label, shape) =>
  html("li", {}, svg("svg", { viewBox: "0 0 22 12", "aria-hidden": "true" }, shape), label);
const lineKey = ({ name, label }) =>
  legendKey(label, svg("g", { class: `curve ${name}` }, svg("path", { d: "M3 6h16" })));
const eventKey = (name, label) => legendKey(label, svg("path", { class: name, d: "M11 0v12" }));
const nonfiniteKey = () =>
  legendKey("inf or NaN", svg("path", { class: "nonfinite of-run", d: "M8 3l6 6m0 -6l-6 6" }));
const skippedKey = () =>
  legendKey("skipped step", svg("rect", { class: "skipped-step", x: 6, width: 10, height: 12 }));

