// Builds elements and formats numbers. A string always becomes text, never markup.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** `html("p.quiet", ...)` makes a paragraph of that class. */
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") }, children);
}

const withAttributes = (attributes, node) => fill(node, attributes, []);

/** A key says which node on the page this one replaces, wherever that is among its siblings. */
const keyed = (key, node) => withAttributes({ "data-key": key }, node);

/** Makes `parent`'s children look like `fresh`. Nodes are reused, so focus and selection survive. */
function patch(parent, fresh) {
  const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(kind(node), [...(spare.get(kind(node)) ?? []), node]);
  const wanted = fresh.map((model) => {
    const node = spare.get(kind(model))?.shift();
    return node ? restyle(node, model) : model;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, i) => {
    // Moving a node drops its focus and selection, so the others move around it.
    const isHeld = [document.activeElement, getSelection().anchorNode].some((held) => node.contains(held));
    while (isHeld && parent.childNodes[i] !== node) parent.append(parent.childNodes[i]);
    if (parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
  });
}

function restyle(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Text) return Object.assign(node, { data: model.data });
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) node.setAttribute(name, value);
  patch(node, [...model.childNodes]);
  return node;
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A list that may wrap between its items, but not within one. */
const phrases = (items, separator) =>
  html("span", items.map((item, i) => [i ? [separator, html("wbr")] : "", html("span.whole", item)]));

/** Text in which `backticks` mark code. */
function prose(text) {
  return text.split("`").map((part, i) => (i % 2 ? html("code", part) : part));
}

/** Each row's first cell is its key. */
function table(headings, rows) {
  const row = (tag, cells) => html("tr", cells.map((cell) => html(tag, cell)));
  const body = rows.map((cells) => keyed(cells[0].textContent ?? cells[0], row("td", cells)));
  return html("div.scroll", html("table", row("th", headings), body));
}

function meter(fraction, kind) {
  return svg("svg", { class: `meter ${kind}` }, svg("rect", { width: percent(fraction, 1), height: "100%" }));
}

const sum = (items, value = (item) => item) => items.reduce((total, item) => total + value(item), 0);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const count = (n) => Math.round(n).toLocaleString("en-US");
const percent = (fraction, digits = 0) => `${(fraction * 100).toFixed(digits)}%`;
/** One in a million is not 0%, and all but one is not 100%. */
const share = (part, whole) =>
  whole ? percent(part % whole ? clamp(part / whole, 0.001, 0.999) : part / whole, 1) : "–";
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds && seconds < 0.01 ? 1 : 0)}\u00a0ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)}\u00a0s`;
  return seconds < 7200 ? `${count(seconds / 60)}\u00a0min` : `${count(seconds / 3600)}\u00a0h`;
}
