"use strict";
// Names come from the traced program, so they enter the page only as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = id => document.getElementById(id);
const FIRST_ROWS = 12;
const FRAME_HEIGHT = 20;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const grouped = count => count.toLocaleString("en-US");
const percent = (part, whole) => `${(100 * part / Math.max(whole, 1)).toFixed(1)}%`;
const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
const remark = text => make("p", { className: "quiet" }, text[0].toUpperCase() + text.slice(1) + ".");

function duration(nanoseconds) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => nanoseconds >= scale) ?? [1, "ns"];
  return `${Number((nanoseconds / scale).toPrecision(3))} ${unit}`;
}

// Kinds of column.
const text = (key, title = key) => ({ key, title, kind: "text", show: String });
const code = (key, title = key) => ({ key, title, kind: "code", show: String });
const id = (key, title = key) => ({ key, title, kind: "number", show: String });
const count = (key, title = key) => ({ key, title, kind: "number", show: grouped });
const time = (key, title) => ({ key, title, kind: "number", show: duration });
const share = (key, whole, title = key) => ({ key, title, kind: "share", show: grouped, whole });

function cell(column, value, largest) {
  const shown = value == null ? "" : column.show(value);
  const element = make("td", { className: column.kind, title: column.kind === "code" ? shown : "" }, shown);
  if (column.kind === "share") {
    element.append(make("span", {}, percent(value, column.whole)));
    element.style.setProperty("--part", percent(value, largest));
  }
  return element;
}

/** A table that sorts by any column. Columns without values are left out. */
function table(rows, allColumns, firstRows = FIRST_ROWS) {
  if (rows.length === 0) return remark("none");
  const columns = allColumns.filter(column => column && rows.some(row => row[column.key] != null));
  const largest = columns.map(column => Math.max(...rows.map(row => row[column.key])));
  const body = make("tbody");
  const more = make("button", { className: "more" }, `Show ${grouped(rows.length - firstRows)} more`);
  let sorted = rows;
  let limit = firstRows;

  function draw() {
    const line = row => make("tr", {}, ...columns.map((column, i) => cell(column, row[column.key], largest[i])));
    body.replaceChildren(...sorted.slice(0, limit).map(line));
    more.hidden = rows.length <= limit;
  }

  function sortBy({ key, kind }, heading) {
    const isWords = kind === "text" || kind === "code";
    const ascending = heading.ariaSort ? heading.ariaSort === "descending" : isWords;
    headings.forEach(other => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    const compare = (a, b) => isWords ? String(a[key] ?? "").localeCompare(b[key] ?? "") : a[key] - b[key];
    sorted = [...rows].sort((a, b) => ascending ? compare(a, b) : compare(b, a));
    draw();
  }

  const headings = columns.map(column => {
    const heading = make("th", { className: column.kind }, make("button", {}, column.title));
    heading.onclick = () => sortBy(column, heading);
    return heading;
  });
  more.onclick = () => { limit = rows.length; draw(); };
  draw();
  const element = make("table", {}, make("thead", {}, make("tr", {}, ...headings)), body);
  return make("div", {}, make("div", { className: "scroll" }, element), more);
}

function drawHeader() {
  const { summary, isa } = data;
  byId("command").textContent = summary.command.map(word => /^[^\s"']+$/.test(word) ? word : JSON.stringify(word)).join(" ") || "Trace";
  document.title = `ptrec: ${byId("command").textContent}`;
  const status = summary.status != null && `exit status ${summary.status}`;
  const facts = [`Recorded by ptrec's ${summary.engine} engine`, summary.facts.cpu, summary.facts.kernel, status];
  byId("origin").textContent = facts.filter(Boolean).join(" · ");
  const figures = [
    ["instructions", grouped(summary.instructions)],
    summary.kernel_instructions > 0 && ["in the kernel", percent(summary.kernel_instructions, summary.instructions)],
    summary.recorder_instructions > 0 && ["only for the recorder", percent(summary.recorder_instructions, summary.instructions)],
    summary.nanoseconds != null && ["while recording", duration(summary.nanoseconds)],
    [data.timeline.all_threads === 1 ? "thread" : "threads", grouped(data.timeline.all_threads)],
    ["syscalls", grouped(summary.syscalls)],
    ["CPU level needed", isa.level],
    [summary.gaps === 1 ? "gap" : "gaps", grouped(summary.gaps), summary.gaps > 0],
  ];
  for (const [label, value, isAlarming] of figures.filter(Boolean)) {
    byId("figures").append(make("div", { className: isAlarming ? "figure alarm" : "figure" }, make("b", {}, value), label));
  }
  byId("gaps").hidden = summary.gaps === 0;
  byId("gaps").append(table(summary.gap_list, [id("tid"), id("n", "before instruction"), code("address"), text("cause")]));
}

function drawFlameGraph() {
  const hash = name => [...name].reduce((value, letter) => (value * 31 + letter.codePointAt(0)) % 9973, 7);
  const userHues = [32, 150, 52, 12, 100, 330];
  const modules = [...new Set(data.flame.functions.slice(1).filter(it => !it[2]).map(it => it[1]))];
  const functions = data.flame.functions.map(([name, module, isKernel], index) => {
    const hue = isKernel ? 212 : userHues[modules.indexOf(module) % userHues.length];
    return { name, module, colour: index === 0 ? "#c9cfd8" : `hsl(${hue} 72% ${66 + hash(name) % 14}%)` };
  });
  const frames = data.flame.frames.map(([, index, total]) => ({ ...functions[index], total, children: [] }));
  data.flame.frames.forEach(([parent], index) => {
    frames[index].parent = frames[parent];
    frames[parent]?.children.push(frames[index]);
  });
  const [root] = frames;
  const help = "A box is as wide as its instructions, with its callees below it. Click one to zoom. Colour shows the module.";
  let zoomed = root;
  // The callers that nearly everything has in common say little, so they start out as one box.
  let folded = [];
  for (let frame = root.children[0]; frame?.children[0]?.total >= 0.98 * root.total; frame = frame.children[0]) {
    folded.push(frame);
  }
  if (folded.length < 3) folded = [];

  const describe = frame => `${frame.name}${frame.module && ` (${frame.module})`}: `
    + `${grouped(frame.total)} instructions, ${percent(frame.total, root.total)}`;
  const query = () => byId("flame-search").value.trim().toLowerCase();
  const matches = frame => frame !== root && query() !== "" && frame.name.toLowerCase().includes(query());
  const matched = frame => matches(frame) ? frame.total : frame.children.reduce((all, it) => all + matched(it), 0);

  function box(frame, depth, left, width) {
    const element = make("div", { className: "frame", title: describe(frame), tabIndex: width > 0.05 ? 0 : -1 });
    element.textContent = width > 0.02 ? frame.name : "";
    element.classList.toggle("match", matches(frame));
    const place = { top: `${depth * FRAME_HEIGHT}px`, left: `${100 * left}%`, width: `${100 * width}%` };
    Object.assign(element.style, place, { background: frame.colour });
    element.onclick = () => { zoomed = frame; draw(); };
    element.onkeydown = event => event.key === "Enter" && element.click();
    element.onmouseenter = () => { byId("flame-detail").textContent = element.title; };
    return element;
  }

  function draw() {
    const boxes = [];
    let deepest = 0;
    /** Returns the depth of its callees. */
    function add(frame, depth, left, width, isAncestor) {
      const place = query() ? -1 : folded.indexOf(frame);
      if (place > 0) return depth;
      const element = box(frame, depth, left, width);
      element.classList.toggle("ancestor", isAncestor);
      if (place === 0) {
        element.textContent = element.title = `${frame.name} … ${folded.at(-1).name}: click to show these ${folded.length} calls`;
        element.style.background = root.colour;
        element.onclick = () => { folded = []; draw(); };
      }
      boxes.push(element);
      deepest = Math.max(deepest, depth);
      return depth + 1;
    }
    const ancestors = [];
    for (let frame = zoomed.parent; frame; frame = frame.parent) ancestors.unshift(frame);
    (function place(frame, depth, left) {
      const width = frame.total / Math.max(zoomed.total, 1);
      if (width < 0.001) return;
      const below = add(frame, depth, left, width, false);
      const isFolded = !query() && folded.includes(frame);
      for (const child of frame.children.slice(0, isFolded ? 1 : undefined)) {
        place(child, below, left);
        left += child.total / zoomed.total;
      }
    })(zoomed, ancestors.reduce((depth, frame) => add(frame, depth, 0, 1, true), 0), 0);
    const spacer = make("div");
    spacer.style.height = `${(deepest + 1) * FRAME_HEIGHT}px`;
    byId("frames").replaceChildren(spacer, ...boxes);
    byId("flame-reset").hidden = zoomed === root;
    byId("flame-matches").textContent = query() && `${percent(matched(root), root.total)} of instructions match`;
  }

  byId("frames").onmouseleave = () => { byId("flame-detail").textContent = help; };
  byId("flame-detail").textContent = help;
  byId("flame-search").oninput = draw;
  byId("flame-reset").onclick = () => { zoomed = root; draw(); };
  draw();
}

function drawThreads() {
  const { start, nanoseconds, threads, all_threads } = data.timeline;
  if (threads.length === 0) return byId("threads").append(remark("this trace has no clock"));
  const shape = (tag, attributes, ...children) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    element.append(...children);
    return element;
  };
  const busiest = Math.max(1, ...threads.map(thread => Math.max(...thread.slices)));
  for (const { tid, comm, life, slices, marks } of threads) {
    const x = moment => slices.length * moment / nanoseconds;
    const bars = slices.map((work, slice) => work > 0 ? `M${slice} 1v${-Math.max(work / busiest, 0.04)}h1V1z` : "");
    const mark = ([moment, kind, label]) => shape("rect",
      { class: kind, x: Math.min(x(moment), slices.length - 1), width: 1, height: 1 },
      shape("title", {}, `${label} at ${duration(start + moment)}`));
    const picture = shape("svg", { viewBox: `0 0 ${slices.length} 1`, preserveAspectRatio: "none" },
      shape("rect", { class: "life", x: x(life[0]), width: x(life[1] - life[0]), height: 1 }),
      shape("path", { class: "work", d: bars.join("") }), ...marks.map(mark));
    byId("threads").append(make("div", { className: "thread" }, make("span", {}, `${tid} ${comm}`), picture));
  }
  const ticks = [0, 1, 2, 3, 4].map(quarter => make("span", {}, start + quarter ? duration(start + nanoseconds * quarter / 4) : "0"));
  byId("threads").append(make("div", { className: "thread" }, make("span"), make("div", { className: "axis" }, ...ticks)));
  const cut = all_threads > threads.length ? `. These are the busiest of ${grouped(all_threads)} threads` : "";
  byId("threads").append(remark(`height shows instructions per time, orange a signal and red a gap${cut}`));
}

function drawTables() {
  const { summary, profile, opcodes, categories, isa, syscalls, hottest } = data;
  const all = summary.instructions;
  const machine = summary.machines.length > 1 && text("machine");
  const section = (name, report, columns, ...more) =>
    byId(name).append(table(report.rows, columns), ...more, ...report.notes.map(remark));
  section("functions", profile, [
    code("function"), text("module"), machine, share("self", all), share("total", all, "with callees"), count("calls"),
    time("nanoseconds", "time"),
  ]);
  section("opcodes", opcodes, [code("opcode"), share("count", all)]);
  section("categories", categories, [text("category"), share("count", all)]);
  isa.rows.forEach(row => { row.required = row.required ? "yes" : "no"; });
  section("isa", isa, [
    code("feature"), share("count", all), text("level"), text("required"), code("first_symbol", "first used at"),
    text("first_module", "module"),
  ]);
  const kernel = sum(syscalls.rows, "kernel_instructions");
  section("syscalls", syscalls, [
    code("name"), machine, share("calls", syscalls.calls), count("errors"),
    kernel > 0 && share("kernel_instructions", kernel, "kernel instructions"), count("mean_kernel_instructions", "mean"),
    count("largest_kernel_instructions", "largest"), time("nanoseconds", "time"),
    time("blocked_nanoseconds", "blocked"),
  ]);
  hottest.forEach((it, index) => {
    const title = make("summary", {}, make("code", {}, it.function), ` in ${it.module}: ${percent(it.self, all)}`);
    const columns = [code("offset"), code("asm", "instruction"), code("source"), share("count", all)];
    byId("hottest").append(make("details", { open: index === 0 }, title, table(it.rows, columns, 30)));
  });
  byId("modules").append(table(summary.modules, [code("module"), machine, share("instructions", all)]));
  byId("snapshots").hidden = summary.snapshots.length === 0;
  const snapshots = [id("snapshot"), time("end_nanoseconds", "ends at"), count("threads"), count("instructions")];
  byId("snapshots").append(table(summary.snapshots, snapshots));
}

drawHeader();
drawFlameGraph();
drawThreads();
drawTables();
