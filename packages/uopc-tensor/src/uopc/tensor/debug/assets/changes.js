// What a pass changed, as a comparison of the IR's text before and after it.

// Beyond this many pairs of lines, a comparison would keep the reader waiting.
const MOST_PAIRS = 3e7;
const CONTEXT_LINES = 2;

// Every pass renumbers the nodes, so lines are compared with their sources' operations as names.
function statements(text) {
  const operation = new Map();
  return text
    .split("\n")
    .filter((line) => line && !line.startsWith("#"))
    .map((line) => {
      const [name, , op] = line.split(" ", 3);
      operation.set(name, op);
      return { line, key: line.replace(/%\d+/g, (found) => operation.get(found)) };
    });
}

// The lines of both texts in order, each with a sign: "-" if it went, "+" if it came, else " ".
function compare(beforeText, afterText) {
  const [before, after] = [beforeText, afterText].map(statements);
  const width = after.length + 1;
  if (before.length * width > MOST_PAIRS) return null;
  const numbers = new Map([...before, ...after].map(({ key }, at) => [key, at]));
  const [old, now] = [before, after].map((lines) => lines.map(({ key }) => numbers.get(key)));
  // The most lines that the two have in common, in order, from each pair of positions on.
  const common = new Uint16Array((before.length + 1) * width);
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1, at = i * width + j; j >= 0; j--, at--) {
      common[at] =
        old[i] === now[j] ? common[at + width + 1] + 1 : Math.max(common[at + width], common[at + 1]);
    }
  }
  const lines = [];
  for (let i = 0, j = 0; i < before.length || j < after.length; ) {
    const at = i * width + j;
    if (old[i] === now[j]) {
      lines.push([" ", after[j++].line]);
      i++;
    } else if (j === after.length || (i < before.length && common[at + width] >= common[at + 1])) {
      lines.push(["-", before[i].line, old[i++]]);
    } else {
      lines.push(["+", after[j].line, now[j++]]);
    }
  }
  return withoutMoves(lines);
}

// The order of the text means nothing, so a line that went and came again has not changed.
function withoutMoves(lines) {
  const gone = new Map();
  for (const line of lines) {
    if (line[0] === "-") gone.set(line[2], [...(gone.get(line[2]) ?? []), line]);
  }
  const moved = new Set();
  const result = lines.map((line) => {
    const earlier = line[0] === "+" && gone.get(line[2])?.shift();
    if (earlier) moved.add(earlier);
    return earlier ? [" ", line[1]] : line;
  });
  return result.filter((line) => !moved.has(line));
}

// The changed lines with a few around them. Each run of one sign is one element.
function drawChanges(lines) {
  const isNear = (at) =>
    lines.slice(Math.max(at - CONTEXT_LINES, 0), at + CONTEXT_LINES + 1).some(([x]) => x !== " ");
  const runs = [];
  lines.forEach(([sign, line], at) => {
    const kind = { "+": "came", "-": "went" }[sign] ?? (isNear(at) ? "stayed" : "faint");
    if (runs.at(-1)?.kind !== kind) runs.push({ kind, lines: [] });
    runs.at(-1).lines.push(`${sign} ${line}`);
  });
  const text = (run) =>
    run.kind === "faint" ? `  ⋮ ${counted(run.lines.length, "line")}` : run.lines.join("\n");
  return make("pre", { class: "changes" }, runs.map((x) => make("div", { class: x.kind }, text(x))));
}

// Such as "+4 fma, +1 alloc, −1 reduce".
function changeInWords(pass, isFirst) {
  if (isFirst) return "";
  if (!pass.changed) return "nothing";
  const signed = (sign, counts) => counts.map(([op, count]) => `${sign}${count}\u00a0${op}`);
  const words = [...signed("+", pass.added), ...signed("−", pass.removed)];
  return words.join(", ") || "the same operations, with other sources or arguments";
}
