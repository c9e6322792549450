// The list of kernels, the details of the chosen one, and what is chosen.

const state = { plan: null, kernel: null, view: "Graph", tab: "overview", plots: [], rows: [] };
let passView = "Changes";

async function readFacts() {
  const packed = Uint8Array.from(atob(byId("facts").textContent), (x) => x.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// Replace numbers by the things that they stand for, and add up the times.
function link(plan) {
  for (const code of plan.codes) Object.assign(code, { launches: [], seconds: 0 });
  plan.kernels.forEach((kernel, number) => {
    const code = plan.codes[kernel.code];
    const sites = kernel.sites.map((at) => plan.sites[at]);
    Object.assign(kernel, { number, code, sites, reads: [], writes: [] });
    kernel.seconds = Math.max(kernel.seconds, 1e-9);
    const words = sites.map((site) => `${site.what} ${place(site)} ${site.text}`);
    kernel.words = [code.name, ...words].join("\n").toLowerCase();
    code.launches.push(kernel);
    code.seconds += kernel.seconds;
  });
  for (const block of plan.blocks) {
    for (const number of block.writers) plan.kernels[number].writes.push(block);
    for (const number of block.readers) plan.kernels[number].reads.push(block);
  }
  plan.seconds = total(plan.kernels.map((kernel) => kernel.seconds));
}

function tabs(names, current, pick) {
  const tab = (name) => ({ role: "tab", "aria-selected": name === current, click: () => pick(name) });
  return names.map((name) => make("button", tab(name), name));
}

function showPlan(plan) {
  state.plan = plan;
  const work = total(plan.kernels.map((kernel) => kernel.code.flops));
  byId("summary").textContent = [
    `${counted(plan.kernels.length, "kernel")}, ${plan.codes.length} distinct`,
    duration(plan.seconds),
    `${flops(work)} at ${rounded(work / plan.seconds / 1e9)} GFLOP/s`,
    `${plan.target}, opt ${plan.opt}`,
  ].join(" · ");
  const { flops: peak, bandwidth } = plan.roof;
  byId("roofline-caption").textContent =
    `Roofline: ${rounded(peak / 1e9)} GFLOP/s, ${rounded(bandwidth / 1e9)} GB/s from memory`;
  byId("arena-caption").textContent = `Arena: ${bytes(plan.arena)} of temporaries`;
  state.plots = [drawRoofline(plan, choose), drawArena(plan, choose), drawEdges(plan)];
  byId("roofline").replaceChildren(state.plots[0].svg);
  byId("arena").replaceChildren(state.plots[1].svg);
  state.kernel = plan.kernels.reduce((a, b) => (b.seconds > a.seconds ? b : a));
  showList();
  choose(state.kernel);
}

function row(kernels, seconds, longest, label, note) {
  const [first] = kernels;
  const element = make(
    "div",
    { class: "row", click: () => choose(first) },
    make(
      "div",
      {},
      make("span", { class: "faint" }, label),
      make("span", { class: "name" }, first.code.name),
      make("span", { class: "wide" }, operations(kernels.flatMap((kernel) => kernel.sites))),
      duration(seconds),
    ),
    make("div", {}, make("span", { class: "wide faint", title: note }, note)),
    make("span", { class: "bar", style: `width: ${percent(seconds / longest)}` }),
  );
  return { element, kernels };
}

function cuts(kernel) {
  if (kernel.check) return `checks: ${kernel.check}`;
  return distinct(kernel.writes.map((block) => `→ ${block.type}: ${block.reason}`)).join("  ");
}

function showList() {
  const { plan, view } = state;
  const wanted = byId("filter").value.trim().toLowerCase();
  const shown = plan.kernels.filter((kernel) => kernel.words.includes(wanted));
  if (view === "Graph") {
    const longest = most(plan.kernels.map((kernel) => kernel.seconds));
    state.rows = shown.map((x) => row([x], x.seconds, longest, String(x.number), cuts(x)));
  } else {
    const groups = distinct(shown.map((kernel) => kernel.code))
      .map((code) => shown.filter((kernel) => kernel.code === code))
      .map((kernels) => [kernels, total(kernels.map((kernel) => kernel.seconds))])
      .sort((a, b) => b[1] - a[1]);
    state.rows = groups.map(([kernels, seconds]) => {
      const speed = rates(kernels[0].code, seconds / kernels.length);
      const note = `${percent(seconds / plan.seconds)} of the time, ${speed}`;
      return row(kernels, seconds, groups[0][1], `${kernels.length} ×`, note);
    });
  }
  const isGraph = view === "Graph" && !wanted;
  const rows = make("div", {}, state.rows.map(({ element }) => element));
  const beside = shown.length ? [] : [make("p", { class: "faint" }, "No kernel matches.")];
  byId("list").classList.toggle("graph", isGraph);
  byId("list").replaceChildren(rows, ...(isGraph ? [state.plots[2].svg] : beside));
  const pick = (name) => {
    state.view = name;
    showList();
  };
  byId("views").replaceChildren(...tabs(["Graph", "Slowest"], view, pick));
  markRow();
}

function markRow() {
  const list = byId("list");
  for (const { element, kernels } of state.rows) {
    if (!element.classList.toggle("chosen", kernels.includes(state.kernel))) continue;
    const top = element.offsetTop - list.scrollTop;
    if (top < -ROW_HEIGHT || top > list.clientHeight) list.scrollTop += top - list.clientHeight / 3;
    else list.scrollTop += Math.min(top, 0) + Math.max(top + ROW_HEIGHT - list.clientHeight, 0);
  }
}

function choose(kernel) {
  state.kernel = kernel;
  for (const plot of state.plots) plot.mark(kernel);
  markRow();
  showDetail();
}

function table(title, rows) {
  if (!rows.length) return null;
  const lines = rows.map((cells) => make("tr", {}, cells.map((cell) => make("td", {}, cell))));
  return [make("h3", {}, title), make("table", {}, lines)];
}

function links(numbers) {
  const button = (number) => {
    const kernel = state.plan.kernels[number];
    const attributes = { class: "link name", title: kernel.code.name, click: () => choose(kernel) };
    return make("button", attributes, `#${number}`);
  };
  return numbers.map(button);
}

function pythonLines(kernel) {
  const where = (site) => `${site.file}:${site.line}`;
  return distinct(kernel.sites.map(where)).map((line) => {
    const sites = kernel.sites.filter((site) => where(site) === line);
    const [site] = sites;
    const text = site.file ? make("code", {}, site.text) : "built before the call";
    return [
      make("span", { class: "faint", title: site.file }, place(site)),
      [text, make("p", { class: "faint" }, distinct(sites.map((x) => x.what)).join(", "))],
    ];
  });
}

function memory(kernel) {
  const cells = (block, ...more) => [
    make("code", {}, block.type),
    make("span", { class: "faint" }, bytes(block.bytes)),
    more,
  ];
  const note = (text) => (text ? faint(text) : null);
  const reads = kernel.reads.map((block) =>
    block.writers.length
      ? cells(block, "from ", links(block.writers), note(whyApart(block, kernel.number)))
      : cells(block, whereItLives(block)),
  );
  const writes = kernel.writes.map((block) => {
    const reasons = distinct(block.readers.map((reader) => whyApart(block, reader)));
    const readers = reasons.map((reason) => {
      const alike = block.readers.filter((reader) => whyApart(block, reader) === reason);
      return make("p", { class: "faint" }, "read by ", links(alike), reason);
    });
    return cells(block, `${whereItLives(block)}: stored because ${block.reason}`, readers);
  });
  return [table("Writes", writes), table("Reads", reads)];
}

const faint = (text) => make("p", { class: "faint" }, text);

function scheduleText(schedule) {
  const lines = schedule.split(/(?<=;) /).map((line) => make("p", {}, make("code", {}, line)));
  return make("div", { id: "schedule" }, lines);
}

// A table for each nest where there was a choice. A timed search may have taken any row, or none.
function runnersUp({ rankings, schedule }) {
  const used = schedule.split(/; (?:then )?/);
  const tables = rankings.map(({ count, best }, at) => {
    const which = rankings.length > 1 ? `Choice ${at + 1}: ` : "";
    const cut = count > best.length ? `, the cheapest ${best.length}` : "";
    const cells = ([cycles, text]) => [
      `${scaled(cycles, 1000, ["", "k", "M", "G", "T"])} cycles`,
      make("span", { class: "faint" }, `× ${(cycles / (best[0][0] || 1)).toFixed(2)}`),
      make("code", { class: used.includes(text) ? "used" : "" }, text),
    ];
    return table(which + counted(count, "schedule") + cut, best.map(cells));
  });
  const note = tables.length
    ? "These costs are the compiler's predictions. The schedule in use is in colour."
    : "The compiler compared no other schedule with this one.";
  return [scheduleText(schedule), faint(note), tables];
}

// `open` makes the names links.
function passTable(title, passes, open) {
  const name = (pass) =>
    open ? make("button", { class: "link", click: () => open(pass.name) }, pass.name) : pass.name;
  const cells = (pass, at) => [
    name(pass),
    counted(pass.nodes, "node"),
    make("span", { class: "faint" }, pass.seconds ? duration(pass.seconds) : ""),
    make("span", { class: pass.changed ? "" : "faint" }, changeInWords(pass, at === 0)),
  ];
  return table(title, passes.map(cells));
}

function passDetail(pass, before) {
  const whole = make("pre", {}, pass.text);
  if (!before) return [faint("The IR after this pass."), whole];
  const took = `This pass took ${duration(pass.seconds)}`;
  if (!pass.changed) return [faint(`${took}, and changed nothing.`), whole];
  const pick = (name) => {
    passView = name;
    showDetail();
  };
  const changes = () => {
    const lines = compare(before.text, pass.text);
    return lines ? drawChanges(lines) : [faint("It is too long to compare line by line."), whole];
  };
  return [
    faint(`${took}: ${changeInWords(pass, false)}.`),
    make("div", { role: "tablist" }, tabs(["Changes", "Whole IR"], passView, pick)),
    passView === "Changes" ? changes() : whole,
  ];
}

function showDetail() {
  const { kernel, plan } = state;
  const { code } = kernel;
  const listing = (note, text) => [faint(note), make("pre", {}, text)];
  const pick = (name) => {
    state.tab = name;
    showDetail();
  };
  const overview = () => [
    kernel.check ? make("p", {}, `It is a check, whose error is: ${kernel.check}`) : null,
    table("Python", pythonLines(kernel)),
    make("h3", {}, "Schedule"),
    scheduleText(code.schedule),
    make("pre", {}, code.loops),
    memory(kernel),
  ];
  const source = () => [
    make("pre", {}, code.source),
    listing("It needs these declarations before it.", code.declarations),
  ];
  const passes = () => [
    passTable("What each pass changed in this kernel", code.passes, pick),
    passTable("Before that, in the whole graph", plan.passes),
  ];
  const contents = new Map([
    ["overview", overview],
    ["runners-up", () => runnersUp(code)],
    ["passes", passes],
    ...code.passes.map((pass, at) => [pass.name, () => passDetail(pass, code.passes[at - 1])]),
    ["source", source],
    ...(code.assembly ? [["assembly", () => make("pre", {}, code.assembly)]] : []),
  ]);
  const tab = contents.has(state.tab) ? state.tab : "overview";
  const others = code.launches.length - 1;
  const facts = [
    `${duration(kernel.seconds)}, ${percent(kernel.seconds / plan.seconds)} of the time`,
    rates(code, kernel.seconds),
    `${flops(code.flops)}, ${bytes(code.bytes)}`,
    ...(others ? [`the same code as ${counted(others, "other")}`] : []),
  ];
  const detail = make(
    "div",
    {},
    make("h2", {}, `#${kernel.number} ${code.name}`),
    make("p", { class: "faint" }, facts.join(" · ")),
    make("div", { role: "tablist" }, tabs([...contents.keys()], tab, pick)),
    contents.get(tab)(),
  );
  byId("detail").replaceChildren(detail);
  byId("detail").scrollTop = 0;
}

function step(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const at = state.rows.findIndex(({ kernels }) => kernels.includes(state.kernel));
  if (by === undefined || !state.rows[at + by]) return;
  event.preventDefault();
  choose(state.rows[at + by].kernels[0]);
}

async function start() {
  const plans = await readFacts();
  plans.forEach(link);
  const menu = byId("plans");
  plans.forEach((plan, at) => {
    const size = `${counted(plan.kernels.length, "kernel")}, ${counted(plan.runs, "run")}`;
    menu.append(make("option", {}, `Plan ${at + 1} of ${plans.length}: ${size}`));
  });
  menu.hidden = plans.length === 1 && plans[0].runs === 1;
  // Work that has no line, such as initializing parameters, is not what the reader came for.
  const own = (kernel) => (kernel.sites.some((site) => site.file) ? kernel.seconds : 0);
  const weights = plans.map((plan) => plan.runs * total(plan.kernels.map(own)));
  menu.selectedIndex = weights.indexOf(most(weights));
  menu.addEventListener("change", () => showPlan(plans[menu.selectedIndex]));
  byId("filter").addEventListener("input", showList);
  byId("list").addEventListener("keydown", step);
  showPlan(plans[menu.selectedIndex]);
}

start();
