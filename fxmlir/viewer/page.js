// The dump viewer. Whatever comes from the data enters the page as a text node, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (value != null) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).text();
}

const count = (n) => n.toLocaleString("en");
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const duration = (s) => (s >= 1 ? `${s.toFixed(1)} s` : `${(s * 1e3).toFixed(s < 0.01 ? 1 : 0)} ms`);
function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes * 1.0005, 1)) / 3));
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
const HUES = [218, 145, 275, 38, 186, 318, 85, 245, 22, 165]; // no red, which would read as an error
const hue = (name) => `--hue: ${HUES.at(data.kernels.findIndex((k) => k.name === name) % HUES.length)}`;
const lineOf = (place) => place.match(/([^/\s]+:\d+)(:\d+)?$/)?.[1];

// Text as rows

const SSA = /%[\w.$-]+/g;
const NUMBER = /(?<![\w.])-?(?:0x[\da-fA-F]+|\d[\d.]*(?:e[+-]?\d+)?)\b/;
const STRING = /"(?:[^"\\]|\\.)*"/;
const LANGUAGES = {
  mlir: {
    comment: /\/\/.*/,
    op: /"[\w.]+"(?=\()|\b[a-z]+\.[\w.]+\b(?! =)|\b(?:call|return|module)\b/,
    string: STRING,
    value: /[%@][\w.$#-]+/,
    type: /\b(?:tensor|vector|tuple)<[\w?]*>?|![\w.]+|\b(?:u?i|b?f)\d+\b/,
  },
  python: {
    comment: /#.*/,
    string: /'[^']*'/,
    op: /@?\b(?:tl|device)\.[\w.]+|\b(?:def|for|in|if|elif|else|import|from)\b/,
    value: /\b\w+(?= = )/,
  },
  llvm: {
    comment: /;.*/,
    string: STRING,
    value: /[%@][\w.$-]+/,
    type: /\b(?:i\d+|float|double|half|bfloat|ptr|void)\b/,
    op: /(?<== )[a-z]+|(?<=^\s*)[a-z]+\b/,
  },
  asm: {
    comment: /\/\/.*|[#;] .*|^\s*[\da-f]+:/,
    string: /<[\w+]+>/,
    value: /%\w+/,
    op: /(?<=^\s*|:\s+|@!?%\w+ )[a-z][\w.:]*/,
  },
};
const TOKENS = Object.fromEntries(
  Object.entries(LANGUAGES).map(([name, kinds]) => {
    const groups = Object.entries({ ...kinds, number: NUMBER });
    return [name, new RegExp(groups.map(([k, re]) => `(?<${k}>${re.source})`).join("|"), "g")];
  }),
);

/** A line as coloured spans, with each occurrence of `query` marked. */
function highlight(text, language, query) {
  const kinds = new Array(text.length).fill("");
  for (const token of text.matchAll(TOKENS[language])) {
    const kind = Object.keys(token.groups).find((name) => token.groups[name] !== undefined);
    kinds.fill(kind, token.index, token.index + token[0].length);
  }
  const marked = new Array(text.length).fill(false);
  const lower = text.toLowerCase();
  for (let at = query ? lower.indexOf(query) : -1; at >= 0; at = lower.indexOf(query, at + 1))
    marked.fill(true, at, at + query.length);
  const parts = [];
  for (let start = 0, end = 1; start < text.length; end++) {
    if (kinds[end] === kinds[start] && marked[end] === marked[start]) continue;
    const tag = marked[start] ? "mark" : "span";
    parts.push(h(tag, { class: kinds[start] || null }, text.slice(start, end)));
    start = end;
  }
  return parts;
}

/**
 * Rows, each with its number in the file and the user's line that it came from. IR loses its
 * location references. A row's `key` calls each value after its node, since the printer's suffixes
 * shift whenever an op comes or goes, and a diff of those would be all noise.
 */
function rowsOf(text, language) {
  const names = text.matchAll(/^(#loc\d*) = loc\("([^"]*)"[()]/gm);
  const nodes = new Map(Array.from(names, (match) => match.slice(1)));
  const values = new Map();
  const rows = [];
  let source;
  text.trimEnd().split("\n").forEach((line, index) => {
    if (line.startsWith("#loc")) return;
    const number = index + 1;
    if (language !== "mlir") {
      source = line.match(/^\s*# (?:.*?\/)?([^/]+?:\d+)/)?.[1] ?? (line ? source : undefined);
      return rows.push({ number, text: line, source });
    }
    const node = nodes.get(line.match(/ loc\((#loc\d*)\)(?: {2}\/\/.*)?$/)?.[1]) ?? "";
    const shown = line.replace(/ loc\((?:"(?:[^"\\]|\\.)*"|[^()"]|\((?:#loc\d*)\))*\)/g, "");
    const defined = shown.match(/^\s*(%[\w.$-]+)/)?.[1];
    if (defined) values.set(defined, `%${node}`);
    const key = shown.replace(SSA, (name) => values.get(name) ?? name);
    rows.push({ number, text: shown, key, source: line.match(/ {2}\/\/ (.*:\d+)$/)?.[1] });
  });
  return rows;
}

/** Patience diff: pairs the nth copy of a row with the nth, and keeps the longest run in order. */
function diff(before, after) {
  const places = new Map();
  for (let at = before.length - 1; at >= 0; at--) {
    if (!places.has(before[at].key)) places.set(before[at].key, []);
    places.get(before[at].key).push(at);
  }
  const piles = [];
  after.forEach((row, to) => {
    const from = places.get(row.key)?.pop();
    if (from === undefined) return;
    let [low, high] = [0, piles.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (piles[middle].from < from) low = middle + 1;
      else high = middle;
    }
    piles[low] = { from, to, previous: piles[low - 1] };
  });
  const pairs = [{ from: before.length, to: after.length }];
  for (let pair = piles.at(-1); pair; pair = pair.previous) pairs.push(pair);
  const rows = [];
  let [i, j] = [0, 0];
  for (const { from, to } of pairs.reverse()) {
    while (i < from) rows.push({ ...before[i++], number: "", change: "removed" });
    while (j < to) rows.push({ ...after[j++], change: "added" });
    if (i++ < before.length) rows.push(after[j++]);
  }
  return rows;
}

/** Folds each long run of rows that are far from a change and from what is searched for. */
function folded(rows, query, context = 3) {
  const near = new Uint8Array(rows.length);
  rows.forEach((row, at) => {
    if (row.change || (query && row.text.toLowerCase().includes(query)))
      near.fill(1, Math.max(at - context, 0), at + context + 1);
  });
  const shown = [];
  for (let at = 0, end; at < rows.length; at = end) {
    for (end = at + 1; !near[at] && end < rows.length && !near[end]; ) end++;
    const run = rows.slice(at, end);
    shown.push(...(run.length > context ? [{ text: "", hidden: run }] : run));
  }
  return shown;
}

/** Shows any number of rows, by making elements only for those in sight. */
class Code {
  static HEIGHT = 18;

  constructor(onhover) {
    this.rows = [];
    this.sight = h("div", { class: "rows" });
    this.sheet = h("div", {}, this.sight);
    this.element = h("div", { class: "code", tabindex: 0, onscroll: () => this.draw() }, this.sheet);
    this.onhover = onhover;
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  show(rows, language) {
    Object.assign(this, { rows, language, current: undefined });
    const digits = String(rows.findLast((row) => row.number)?.number ?? 0).length;
    const widest = rows.reduce((most, row) => Math.max(most, row.text.length), 0);
    this.element.style.setProperty("--gutter", `${digits + 5}ch`);
    this.sheet.style.cssText = `height: ${rows.length * Code.HEIGHT}px; min-width: ${widest + digits + 7}ch`;
    this.draw();
  }

  draw() {
    const first = Math.max(Math.floor(this.element.scrollTop / Code.HEIGHT) - 10, 0);
    const last = first + Math.ceil(this.element.clientHeight / Code.HEIGHT) + 20;
    this.sight.style.top = `${first * Code.HEIGHT}px`;
    this.sight.replaceChildren(...this.rows.slice(first, last).map((row) => this.drawRow(row)));
  }

  drawRow(row) {
    const sign = { added: "+", removed: "−" }[row.change] ?? " ";
    const gutter = h("span", { class: "gutter" }, `${row.number ?? ""} ${sign}`);
    if (row.hidden) {
      const onclick = () =>
        this.show(this.rows.flatMap((r) => (r === row ? row.hidden : r)), this.language);
      return h("div", { class: "row fold", onclick }, gutter, `${count(row.hidden.length)} unchanged lines`);
    }
    const attributes = {
      class: ["row", row.change, row === this.current && "current"].filter(Boolean).join(" "),
      "data-source": row.source,
      onmouseenter: () => this.onhover?.(row.source),
    };
    return h("div", attributes, gutter, highlight(row.text, this.language, query()));
  }

  /** A way to go to each row that has the text. */
  matches(text) {
    this.current = undefined;
    this.draw();
    return this.rows.flatMap((row, at) => {
      const column = text ? row.text.toLowerCase().indexOf(text) : -1;
      if (column < 0) return [];
      return () => {
        this.current = row;
        const { clientHeight, clientWidth } = this.element;
        this.element.scrollTo((column + text.length + 14) * 7.3 - clientWidth, at * Code.HEIGHT - clientHeight / 3);
        this.draw();
      };
    });
  }
}

function tabs(titles, choose) {
  const buttons = titles.map((title, at) => h("button", { onclick: () => press(at) }, title));
  function press(at) {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === at));
    return choose(at);
  }
  return { element: h("div", { class: "end" }, buttons), press };
}

const section = (title, entries) => entries?.length > 0 && [h("h3", {}, title), entries];
const line = (text) => h("div", {}, h("code", {}, text));
const placeEntry = (place, more = {}) =>
  h("div", { class: "entry", "data-source": lineOf(place.at), ...more },
    h("small", {}, place.at), h("code", {}, place.code));

// Views. Each gives its elements, and `matches`, which searches it.

async function passView(index) {
  const [stage, previous] = [data.passes[index], data.passes[index - 1]];
  const rows = rowsOf(await unpack(stage.text), "mlir");
  const changes = previous && diff(rowsOf(await unpack(previous.text), "mlir"), rows);
  const total = (change) => count(changes.filter((row) => row.change === change).length);
  const code = new Code();
  let whole = !changes;
  const refresh = () => code.show(whole ? rows : folded(changes, query()), "mlir");
  const modes = tabs(["Changes", "Whole IR"], (at) => {
    whole = at === 1;
    refresh();
    if (code.element.isConnected) search();
  });
  changes ? modes.press(0) : refresh();
  const bar = h("div", { class: "bar" },
    h("h2", {}, stage.name),
    h("small", {}, changes ? `fxmlir-opt ${previous.file} --${stage.name}  →  ${stage.file}` : stage.file),
    changes && [
      h("span", { class: "plus" }, `+${total("added")}`),
      h("span", { class: "minus" }, `−${total("removed")}`),
      modes.element,
    ]);
  return { elements: [bar, code.element], matches: (text) => (refresh(), code.matches(text)) };
}

function meters(title, kernel, key, format) {
  const most = Math.max(kernel.before[key], kernel.after[key], 1);
  const meter = (label, value) =>
    h("div", { class: "meter" },
      h("small", {}, label), h("i", { style: `width: ${(100 * value) / most}%` }), h("span", {}, format(value)));
  return section(title, [meter("eager", kernel.before[key]), meter("fused", kernel.after[key])]);
}

async function kernelView(kernel) {
  const light = (source) => {
    for (const node of document.querySelectorAll("main [data-source]"))
      node.classList.toggle("lit", node.dataset.source === source);
  };
  const [ir, code] = [new Code(light), new Code(light)];
  // In so narrow a column, the operands' types would hide the result's.
  const brief = (row, at) => ({ ...row, number: at + 1, text: row.text.replace(/ : \(.*\) -> /, " : ") });
  ir.show(rowsOf(await unpack(kernel.ir), "mlir").map(brief), "mlir");
  const listings = tabs(kernel.code.map((listing) => listing.title), async (at) => {
    const { text, language } = kernel.code[at];
    code.element.scrollTo(0, 0);
    code.show(rowsOf(await unpack(text), language), language);
    if (code.element.isConnected) search();
  });
  if (kernel.code.length) await listings.press(0);
  const facts = h("aside", {},
    section("Source", kernel.sources.map((p) => placeEntry(p, { onmouseenter: () => light(lineOf(p.at)) }))),
    meters(`Bytes moved, in ${plural(kernel.calls, "call")}`, kernel, "bytes", size),
    meters("Launches", kernel, "launches", count),
    section("Reads", kernel.inputs.map(line)),
    section("Returns", kernel.outputs.map(line)),
    section("Apart from its producer", Array.from(Map.groupBy(kernel.splits, (s) => s.reason), ([reason, splits]) =>
      h("div", { class: "entry" }, h("span", {}, reason), splits.map((s) => h("small", {}, s.source?.at))))));
  const elements = [
    h("div", { class: "bar" },
      h("h2", {}, h("span", { class: "dot", style: hue(kernel.name) }), kernel.name),
      h("small", {}, kernel.ops.join(" ")),
      h("a", { class: "end", href: `#graph/${kernel.name}` }, "Show in the graph")),
    h("div", { class: "columns" }, facts,
      h("div", { class: "column" }, h("div", { class: "bar" }, h("h3", {}, "IR")), ir.element),
      h("div", { class: "column" }, h("div", { class: "bar" }, h("h3", {}, "Code"), listings.element), code.element)),
  ];
  return { elements, matches: (text) => [...ir.matches(text), ...code.matches(text)] };
}

// The graph runs down the page in rows. An edge that skips rows takes a lane on the left.

const [CHARACTER, CHIP, ROW_GAP, BOX_GAP, LANE, WRAP, MOST_CHIPS, MOST_IN_ROW] = [7, 21, 30, 16, 9, 330, 24, 4];

function measure(box) {
  box.note = box.types.length > 1 ? `${box.types[0]} +${box.types.length - 1}` : (box.types[0] ?? "");
  box.label = box.kind === "native" ? box.ops[0] : box.name;
  box.width = Math.max(box.label.length * CHARACTER, box.note.length * 6.1) + 20;
  box.height = 38;
  if (box.kind !== "kernel") return;
  const labels = box.ops.slice(0, MOST_CHIPS);
  if (box.ops.length > MOST_CHIPS) labels.push(`+${box.ops.length - MOST_CHIPS}`);
  let [x, y] = [8, 22];
  box.chips = labels.map((label) => {
    const width = label.length * CHARACTER + 10;
    if (x + width > WRAP) [x, y] = [8, y + CHIP];
    const chip = { label, x, y, width };
    x += width + 4;
    box.width = Math.max(box.width, x + 4);
    return chip;
  });
  box.height = y + CHIP + 18;
}

function arrange(boxes) {
  const rows = [];
  boxes.forEach((box) => (box.to = []));
  for (const box of boxes) {
    measure(box);
    box.feeders = box.from.map((at) => boxes[at]);
    box.feeders.forEach((feeder) => feeder.to.push(box));
    box.row = box.feeders.reduce((row, feeder) => Math.max(row, feeder.row + 1), 0);
    // What only weights feed stays where it runs, and does not crowd the first row.
    if (!box.feeders.length && box.kind !== "input") box.row = Math.max(rows.length - 1, 0);
    while (rows[box.row]?.length >= MOST_IN_ROW) box.row++;
    (rows[box.row] ??= []).push(box);
  }
  let [top, half] = [20, 0];
  for (const row of rows) {
    const pull = (box) => box.feeders.reduce((sum, f) => sum + f.x + f.width / 2, 0) / (box.feeders.length || 1);
    row.sort((a, b) => pull(a) - pull(b));
    const width = row.reduce((sum, box) => sum + box.width + BOX_GAP, -BOX_GAP);
    const height = Math.max(...row.map((box) => box.height));
    let x = -width / 2;
    for (const box of row) {
      Object.assign(box, { x, y: top, bottom: top + height });
      x += box.width + BOX_GAP;
    }
    [top, half] = [top + height + ROW_GAP, Math.max(half, width / 2)];
  }
  return { rows, half, height: top };
}

/** Gives each box whose value skips rows the nearest lane that is clear of the boxes on its way. */
function route(rows) {
  const taken = rows.map((row) => row[0].x);
  const reach = (box) => box.to.reduce((last, user) => Math.max(last, user.row), 0);
  const long = rows.flat().filter((box) => reach(box) > box.row + 1);
  for (const box of long.sort((a, b) => reach(a) - a.row - (reach(b) - b.row))) {
    const passed = taken.slice(box.row + 1, reach(box));
    box.lane = passed.reduce((a, b) => Math.min(a, b)) - LANE * 1.5;
    taken.fill(box.lane, box.row + 1, reach(box));
  }
  return taken.reduce((a, b) => Math.min(a, b));
}

function edge(from, to) {
  const feeders = to.feeders.toSorted((a, b) => entry(a, to) - entry(b, to));
  const end = to.x + (to.width * (feeders.indexOf(from) + 1)) / (feeders.length + 1);
  const curve = (x1, y1, x2, y2) => `V${y1}C${x1} ${(y1 + y2) / 2} ${x2} ${(y1 + y2) / 2} ${x2} ${y2}`;
  const direct = to.row === from.row + 1;
  const start = from.x + (direct ? from.width / 2 : Math.min(from.width / 2, 24));
  const way = direct
    ? curve(start, from.bottom, end, to.y)
    : curve(start, from.bottom, from.lane, from.bottom + ROW_GAP) + curve(from.lane, to.y - ROW_GAP, end, to.y);
  return svg("path", { d: `M${start} ${from.y + from.height}${way}m-3 -5l3 5l3 -5` });
}
const entry = (from, to) => (to.row === from.row + 1 ? from.x + from.width / 2 : -1e6 - from.lane);

function drawBox(box, onclick) {
  const text = (x, y, content, more) => svg("text", { x, y, ...more }, content);
  const centred = { "text-anchor": "middle" };
  const attributes = { class: `box ${box.kind}`, transform: `translate(${box.x} ${box.y})`, onclick };
  return svg("g", { ...attributes, style: box.chips && hue(box.name) },
    svg("rect", { width: box.width, height: box.height, rx: 7 }),
    box.chips
      ? [
          text(9, 15, box.label, { class: "note" }),
          svg("g", {}, box.chips.map(({ label, x, y, width }) => [
            svg("rect", { class: "chip", x, y, width, height: CHIP - 3, rx: 4 }),
            text(x + width / 2, y + 13, label, centred),
          ])),
          text(9, box.height - 7, box.note, { class: "note" }),
        ]
      : [
          text(box.width / 2, 16, box.label, centred),
          text(box.width / 2, 30, box.note, { class: "note", ...centred }),
        ]);
}

function boxFacts(box) {
  const isKernel = data.kernels.some((kernel) => kernel.name === box.name);
  return [
    h("h2", {}, isKernel ? h("a", { href: `#kernel/${box.name}` }, box.name, " →") : box.name),
    section(isKernel ? "Apart from its producer" : "Left to PyTorch", box.reasons?.map((r) => h("p", {}, r))),
    section("Source", box.sources?.map((place) => placeEntry(place))),
    section("Nodes", box.nodes?.length ? [line(box.nodes.join(" "))] : []),
    section("Weights", box.weights.map(line)),
    section("Results", box.types.map(line)),
  ];
}

function nativeFacts() {
  const natives = data.graph.filter((box) => box.kind === "native" && box.reasons.length);
  const groups = [...Map.groupBy(natives, (box) => `${box.name} ${box.reasons}`).values()];
  const entries = groups.sort((a, b) => b.length - a.length).map(([first, ...rest]) =>
    h("a", { class: "entry", href: `#graph/${first.name}` },
      h("code", {}, `${count(rest.length + 1)} × ${first.name.replace(/^aten\.|\.default$/g, "")}`), h("small", {}, first.reasons[0])));
  return [section("Left to PyTorch", entries), h("h3"), h("small", {}, "Click a box for its source lines and reasons.")];
}

function graphView() {
  const boxes = data.graph;
  const { rows, half, height } = arrange(boxes);
  const left = Math.min(route(rows), -half) - 20;
  const width = half + 20 - left;
  const facts = h("aside");
  const edges = boxes.flatMap((to) => to.feeders.map((from) => ({ from, to, element: edge(from, to) })));
  function choose(chosen) {
    for (const box of boxes) box.element.classList.toggle("chosen", box === chosen);
    for (const { from, to, element } of edges) element.classList.toggle("near", from === chosen || to === chosen);
    facts.replaceChildren(h("div", {}, chosen ? boxFacts(chosen) : nativeFacts()));
  }
  for (const box of boxes) {
    box.element = drawBox(box, (event) => (event.stopPropagation(), choose(box)));
    const places = (box.sources ?? []).flatMap((place) => [place.at, place.code]);
    box.text = [box.name, box.ops, box.nodes, box.weights, box.reasons, box.types, places].join(" ").toLowerCase();
  }
  const picture = svg("svg", { viewBox: `${left} 0 ${width} ${height}`, width },
    edges.map((e) => e.element), boxes.map((box) => box.element));
  const canvas = h("div", { class: "canvas", tabindex: 0, onclick: () => choose() }, picture);
  const scales = [1, 0.6, 0.3];
  const zoom = tabs(scales.map((scale) => `${scale * 100}%`), (at) => {
    const middle = (canvas.scrollTop + canvas.clientHeight / 2) / canvas.scrollHeight;
    picture.setAttribute("width", width * scales[at]);
    canvas.scrollTop = middle * canvas.scrollHeight - canvas.clientHeight / 2;
  });
  zoom.press(0);
  choose();
  const kinds = Map.groupBy(boxes, (box) => box.kind);
  const summary = [plural(kinds.get("kernel")?.length ?? 0, "kernel call"), plural(kinds.get("native")?.length ?? 0, "native op")];
  const bar = h("div", { class: "bar" }, h("h2", {}, "Graph"), h("small", {}, `${summary.join(", ")}; views are not drawn`), zoom.element);
  return {
    elements: [h("div", { class: "columns" }, h("div", { class: "column" }, bar, canvas), facts)],
    matches: (text) =>
      boxes.filter((box) => box.element.classList.toggle("match", Boolean(text) && box.text.includes(text)))
        .map((box) => () => (choose(box), box.element.scrollIntoView({ block: "center", inline: "center" }))),
  };
}

// Searching and moving about

let view, found = [], position = 0;
const query = () => $("#search").value.toLowerCase();

function visit(step) {
  position = (position + step + found.length) % found.length || 0;
  found[position]?.();
  $("#found").textContent = !query() ? "" : found.length ? `${position + 1} of ${count(found.length)}` : "no match";
}

function search() {
  [found, position] = [view.matches(query()), 0];
  visit(0);
}

async function navigate() {
  const wanted = location.hash;
  const [kind, name = ""] = wanted.slice(1).split("/");
  const kernel = kind === "kernel" && data.kernels.find((k) => k.name === name);
  let index = kind === "pass" && Object.hasOwn(data.passes, name) ? Number(name) : -1;
  if (index < 0 && !data.graph.length) index = data.passes.length - 1;
  const next = await (kernel ? kernelView(kernel) : index >= 0 ? passView(index) : graphView());
  if (wanted !== location.hash) return;
  view = next;
  const here = kernel ? `#kernel/${name}` : index >= 0 ? `#pass/${index}` : "#graph";
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === here);
  $("#search").value = here === "#graph" ? decodeURIComponent(name) : "";
  $("main").replaceChildren(...(data.failure ? [h("pre", { class: "failure" }, data.failure)] : []), ...view.elements);
  search();
  document.body.dataset.view = here;
}

const figure = (label, key, format) =>
  h("span", { class: "figure" }, h("small", {}, label), `${format(data.before[key])} → `, h("b", {}, format(data.after[key])));

document.title = `${data.title} · fxmlir`;
$("#title").append(data.title);
if (data.before) $("#totals").append(figure("Launches", "launches", count), figure("Bytes moved", "bytes", size));
fill($("nav"), {}, [
  data.graph.length > 0 && h("a", { href: "#graph" }, h("span", {}, "Graph")),
  section("Passes", data.passes.map((stage, at) =>
    h("a", { href: `#pass/${at}` },
      h("span", {}, stage.name),
      h("small", {}, plural(stage.ops, "op")),
      h("small", { class: "time" }, stage.seconds !== null && duration(stage.seconds))))),
  section("Kernels", data.kernels.map((kernel) =>
    h("a", { href: `#kernel/${kernel.name}`, title: kernel.ops.join(" ") },
      h("span", {}, h("span", { class: "dot", style: hue(kernel.name) }), kernel.ops.join(" ")),
      h("small", {}, `× ${count(kernel.calls)}`),
      h("small", { class: "below" }, kernel.name)))),
]);
$("#search").oninput = search;
$("#search").addEventListener("keydown", (event) => {
  if (event.key === "Enter") visit(event.shiftKey ? -1 : 1);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== $("#search")) {
    event.preventDefault();
    $("#search").select();
  }
});
window.onhashchange = navigate;
navigate();
