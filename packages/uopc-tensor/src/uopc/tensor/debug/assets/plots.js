// The three drawings. Each returns its SVG, and a function that marks the chosen kernel in it.

const ROW_HEIGHT = 50;
const GUTTER = 96;
// An edge across more rows than this is drawn only while one of its ends is chosen.
const FAR_ROWS = 24;
const PLOT = { width: 400, height: 220, left: 52, right: 386, top: 8, bottom: 188 };

function drawEdges(plan) {
  const svg = make("svg", { width: GUTTER, height: plan.kernels.length * ROW_HEIGHT });
  const edges = [];
  for (const block of plan.blocks) {
    for (const from of block.writers) {
      for (const to of block.readers) {
        const top = (from + 0.62) * ROW_HEIGHT;
        const bottom = (to + 0.3) * ROW_HEIGHT;
        const x = Math.max(GUTTER - 12 - 10 * Math.log2(to - from), 4);
        const d = `M${GUTTER} ${top} Q${x} ${top} ${x} ${top + 14} V${bottom - 14}
          Q${x} ${bottom} ${GUTTER} ${bottom} m-5 -4 l5 4 l-6 2`;
        const tip = `${block.type}: stored because ${block.reason}. ${whyApart(block, to)}`;
        const kind = to - from > FAR_ROWS ? "far" : "";
        const path = make("path", { d, class: kind }, make("title", {}, tip));
        svg.append(path);
        edges.push({ path, from, to });
      }
    }
  }
  const mark = (kernel) => {
    for (const { path, from, to } of edges) {
      path.classList.toggle("in", to === kernel.number);
      path.classList.toggle("out", from === kernel.number);
    }
  };
  return { svg, mark };
}

// A frame with grid lines. A tick is a position and its label.
function frame(xTicks, yTicks, xTitle, yTitle) {
  const { width, height, left, right, top, bottom } = PLOT;
  const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, text);
  const turned = { transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)` };
  return make(
    "svg",
    { viewBox: `0 0 ${width} ${height}` },
    xTicks.map(([x, text]) => [
      make("line", { class: "grid", x1: x, x2: x, y1: top, y2: bottom }),
      label(x, bottom + 13, "middle", text),
    ]),
    yTicks.map(([y, text]) => [
      make("line", { class: "grid", x1: left, x2: right, y1: y, y2: y }),
      label(left - 4, y + 3, "end", text),
    ]),
    label((left + right) / 2, height - 4, "middle", xTitle),
    make("g", turned, label(0, 0, "middle", yTitle)),
  );
}

// A logarithmic axis over whole decades that holds the values.
function decades(values, start, end) {
  const low = Math.floor(Math.log10(least(values) / 1.2));
  const high = Math.ceil(Math.log10(most(values) * 1.2));
  const at = (value) => start + ((end - start) * (Math.log10(value) - low)) / (high - low);
  const ticks = Array.from({ length: high - low + 1 }, (_, k) => 10 ** (low + k));
  return { at, ticks: ticks.map((x) => [at(x), rounded(x)]), low: 10 ** low, high: 10 ** high };
}

// One dot for each distinct kernel that does arithmetic. Its area is its share of the time.
function drawRoofline(plan, choose) {
  const peak = plan.roof.flops / 1e9;
  const bandwidth = plan.roof.bandwidth / 1e9;
  const points = plan.codes
    .filter((code) => code.flops && code.bytes)
    .map((code) => ({
      code,
      x: code.flops / code.bytes,
      y: (code.flops * code.launches.length) / code.seconds / 1e9,
    }));
  const across = decades([peak / bandwidth, ...points.map((p) => p.x)], PLOT.left, PLOT.right);
  const up = decades([peak, peak / 10, ...points.map((p) => p.y)], PLOT.bottom, PLOT.top);
  const svg = frame(across.ticks, up.ticks, "FLOP per byte", "GFLOP/s");
  const first = Math.max(across.low, up.low / bandwidth);
  const roof = `M${across.at(first)} ${up.at(first * bandwidth)}
    L${across.at(peak / bandwidth)} ${up.at(peak)} H${PLOT.right}`;
  svg.append(make("path", { class: "roof", d: roof }));
  const dots = points
    .sort((a, b) => b.code.seconds - a.code.seconds)
    .map(({ code, x, y }) => {
      const share = code.seconds / plan.seconds;
      const circle = { cx: across.at(x), cy: up.at(y), r: 2 + 11 * Math.sqrt(share) };
      const tip = `${code.name} × ${code.launches.length}: ${percent(share)} of the time`;
      const click = () => choose(code.launches[0]);
      return [code, make("circle", { class: "mark", ...circle, click }, make("title", {}, tip))];
    });
  for (const [, dot] of dots) svg.append(dot);
  const mark = (kernel) => {
    for (const [code, dot] of dots) dot.classList.toggle("chosen", code === kernel.code);
  };
  return { svg, mark };
}

// Each temporary is a rectangle: the kernels through which it lives, by its bytes in the arena.
function drawArena(plan, choose) {
  const count = plan.kernels.length;
  const size = Math.max(plan.arena, 1);
  const x = (number) => PLOT.left + ((PLOT.right - PLOT.left) * number) / count;
  const y = (offset) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * offset) / size;
  const quarters = plan.arena ? [0, 0.25, 0.5, 0.75, 1] : [0];
  const numbers = distinct([0, 0.25, 0.5, 0.75].map((share) => Math.floor(share * count)));
  const svg = frame(
    numbers.map((number) => [x(number + 0.5), String(number)]),
    quarters.map((share) => [y(share * size), bytes(share * size)]),
    "kernel",
    "",
  );
  const boxes = plan.blocks
    .filter((block) => block.region === "arena" && block.writers.length)
    .map((block) => {
      const first = block.writers[0];
      const last = most([...block.writers, ...block.readers]);
      const top = y(block.place + block.bytes);
      const height = y(block.place) - top;
      const box = {
        x: x(first),
        width: Math.max(x(last + 1) - x(first) - 0.5, 0.6),
        y: top,
        height: Math.max(height - 0.5, 0.6),
        click: () => choose(plan.kernels[first]),
      };
      const tip = `${block.type}, ${bytes(block.bytes)}, kernels ${first} to ${last}`;
      return [block, make("rect", { class: "mark", ...box }, make("title", {}, tip))];
    });
  for (const [, box] of boxes) svg.append(box);
  const band = { y: PLOT.top, height: PLOT.bottom - PLOT.top, width: Math.max(x(1) - x(0), 1.5) };
  const cursor = svg.appendChild(make("rect", { class: "cursor", ...band }));
  const mark = (kernel) => {
    cursor.setAttribute("x", x(kernel.number));
    for (const [block, box] of boxes) {
      box.classList.toggle("chosen", kernel.writes.includes(block));
      box.classList.toggle("read", kernel.reads.includes(block));
    }
  };
  return { svg, mark };
}
