"use strict";
// Building elements, and putting numbers and facts into words. Strings only ever become text nodes.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "title"]);

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "click") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child !== null) element.append(child);
  return element;
}

const byId = (id) => document.getElementById(id);
const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const distinct = (items) => [...new Set(items)];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const rounded = (number) => String(Number(number.toPrecision(3)));

function scaled(number, step, units) {
  let at = 0;
  for (; number >= step && at < units.length - 1; at++) number /= step;
  return `${rounded(number)} ${units[at]}`;
}

const duration = (seconds) => scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB"]);
const flops = (count) => scaled(count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function rates(code, seconds) {
  const giga = (amount) => rounded(amount / seconds / 1e9);
  return `${giga(code.flops)} GFLOP/s, ${giga(code.bytes)} GB/s`;
}

const place = (site) => (site.file ? `${site.file.split(/[\\/]/).pop()}:${site.line}` : "");

function operations(sites) {
  return distinct(sites.map((site) => (site.gradient ? "∇" : "") + site.operation)).join(", ");
}

function whereItLives(block) {
  if (block.region === "arena") return "temporary";
  const inPlace = block.overwrites === null ? "" : `, over input ${block.overwrites}`;
  return `${block.region} ${block.place}${inPlace}`;
}

// Why the kernel that wrote a block did not join one that reads it.
function whyApart(block, reader) {
  const { loop, rows } = block.apart[reader] ?? {};
  if (loop === rows) return loop ? `Not fused: ${loop}.` : "";
  const first = loop ? `Not one loop: ${loop}. ` : "";
  return first + (rows ? `Not one pass over rows: ${rows}.` : "");
}
