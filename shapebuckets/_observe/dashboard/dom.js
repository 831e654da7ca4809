// Builds elements and formats numbers. A string always becomes text, never markup.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

/** `html("p.quiet", ...)` makes a paragraph of that class. */
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") }, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Text in which `backticks` mark code. */
function prose(text) {
  return text.split("`").map((part, i) => (i % 2 ? html("code", part) : part));
}

function table(headings, rows) {
  const row = (tag, cells) => html("tr", cells.map((cell) => html(tag, cell)));
  return html("table", row("th", headings), rows.map((cells) => row("td", cells)));
}

function meter(share, kind) {
  const bar = html("span");
  bar.style.width = `${Math.min(share, 1) * 100}%`;
  return html(`span.meter.${kind}`, bar);
}

const sum = (items, value = (item) => item) => items.reduce((total, item) => total + value(item), 0);
const count = (n) => Math.round(n).toLocaleString("en-US");
const percent = (share, digits = 0) => `${(share * 100).toFixed(digits)}%`;
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds && seconds < 0.01 ? 1 : 0)}\u00a0ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)}\u00a0s`;
  return seconds < 7200 ? `${count(seconds / 60)}\u00a0min` : `${count(seconds / 3600)}\u00a0h`;
}
