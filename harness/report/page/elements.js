// Building the page. Text only ever enters it as text nodes and attribute values.

const byId = (id) => document.getElementById(id);

// Attributes and children that are undefined, null or false are left out.
function fill(node, attributes, children) {
  const isGiven = (value) => value !== undefined && value !== null && value !== false;
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (isGiven(value)) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (isGiven(child)) node.append(child);
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function setChildren(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

// Lets a long name wrap after its slashes, dots and underscores.
function breakable(name) {
  return name.split(/(?<=[/._])/).flatMap((part) => [part, html("wbr")]);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

