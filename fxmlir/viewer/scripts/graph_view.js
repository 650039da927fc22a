// The graph after fusion, with what is known of the chosen box beside it.

function drawBox(box, onclick) {
  const text = (x, y, content, more) => svg("text", { x, y, ...more }, content);
  const centred = { "text-anchor": "middle" };
  const attributes = {
    class: `box ${box.kind}`,
    transform: `translate(${box.x} ${box.y})`,
    role: "button",
    tabindex: -1,
    "aria-label": `${box.kind} ${box.name}`,
    onclick,
  };
  return svg("g", { ...attributes, style: box.chips && hue(box.kernel) },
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

function kernelHref(box) {
  const kernel = kernelNamed(box.kernel);
  return kernel && href(`kernel/${kernel.label}`, { call: kernel.calls.indexOf(box) || null });
}

function boxFacts(box) {
  const link = box.kernel && kernelHref(box);
  return [
    h("h2", {}, link ? h("a", { href: link }, box.name, " →") : box.name),
    timingFacts(box.timing),
    box.kernel ? apartFromProducers(box) : section("Left to PyTorch", box.reasons.map((reason) => h("p", {}, reason))),
    section("Source", box.places.map((place) => placeEntry(place))),
    section("Nodes", box.nodes.length ? [line(box.nodes.join(" "))] : []),
    section("Reads", box.inputs.map(inputEntry)),
    section("Runs after the write of", box.after.map((at) => h("p", {}, boxLink(data.graph[at], data.graph[at].name)))),
    section("Results", box.results.map(resultEntry)),
  ];
}

function undrawnFacts(node) {
  const near = data.graph[node.box];
  return [
    h("h2", {}, node.node),
    h("p", { class: "why" }, `This ${bareOp(node.op)} ${node.why}.`),
    near && h("p", {}, boxLink(near, `Go to ${shortOp(near.name)}`)),
    node.pass !== null &&
      h("p", {}, h("a", { href: href(`pass/${node.pass}`, { q: `%${node.node}` }) }, `Show it in ${data.passes[node.pass].file}`)),
    section("Source", node.places.map((place) => placeEntry(place))),
  ];
}

function nativeFacts() {
  const natives = data.graph.filter((box) => box.kind === "native" && box.reasons.length);
  const groups = [...Map.groupBy(natives, (box) => `${box.name} ${box.reasons}`).values()];
  const entries = groups.sort((a, b) => b.length - a.length).map(([first, ...rest]) =>
    h("a", { class: "entry", href: href("graph", { box: first.at }) },
      h("code", {}, `${count(rest.length + 1)} × ${shortOp(first.name)}`), h("small", {}, first.reasons[0])));
  const hint = "Click a box for its source lines and reasons. The arrow keys go from box to box, and Enter opens a kernel.";
  return [section("Left to PyTorch", entries), h("h3"), h("small", {}, hint)];
}

function textOf(box) {
  const lines = box.places.flatMap(([own]) => Object.values(data.lines[own]));
  const types = box.results.map((value) => value.type);
  return [box.name, box.kernel, box.ops, box.nodes, box.weights, box.reasons, types, lines].join(" ");
}

/** Nodes of exactly that name come first, then ops of that name, then whole words, then the rest. */
function graphMatches(query) {
  const candidates = [
    ...data.graph.map((box) => ({ to: { box: box.at }, nodes: box.nodes, ops: [box.name, ...box.ops], text: (box.text ??= textOf(box)) })),
    ...data.undrawn.map(({ node, op }) => ({ to: { node }, nodes: [node], ops: [], text: `${node} ${op}`, isLast: true })),
  ];
  const has = (names, wanted) => names.some((own) => own.toLowerCase() === wanted);
  return candidates.flatMap(({ to, nodes, ops, text, isLast = false }) => {
    if (has(nodes, query.value ? query.node : query.text)) return { to, rank: 0 };
    const inText = query.value ? -1 : query.rankIn(text);
    if (inText < 0) return [];
    const spellings = ops.flatMap((op) => [op, bareOp(op), op.replace(/\.\w+$/, "")]);
    return { to, rank: has(spellings, query.text) ? 1 : 2 + inText + 2 * isLast };
  });
}

function graphView() {
  const boxes = data.graph;
  const { rows, half, height } = arrange(boxes);
  const left = Math.min(route(rows), -half) - 20;
  const width = half + 20 - left;
  const facts = h("aside", { class: "scrolls" });
  const edges = boxes.flatMap((to) => to.feeders.map((from) => ({ from, to, element: edge(from, to) })));
  const select = (box, how) => change({ box: box?.at, node: null, ...(!box && { q: null, hit: null }) }, how);
  for (const box of boxes) {
    box.element = drawBox(box, (event) => (event.stopPropagation(), select(box, { replace: false })));
    box.element.onkeydown = (event) => {
      const row = rows[box.row + ({ ArrowUp: -1, ArrowDown: 1 }[event.key] ?? NaN)];
      const distance = (other) => Math.abs(other.x + other.width / 2 - box.x - box.width / 2);
      const next = row?.toSorted((a, b) => distance(a) - distance(b))[0] ??
        rows[box.row][rows[box.row].indexOf(box) + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? NaN)];
      if (next) next.element.focus({ preventScroll: true }), select(next);
      else if (event.key === "Enter" && box.kernel && kernelHref(box)) go(kernelHref(box));
      else if (event.key === "Enter" || event.key === " ") select(box);
      else if (event.key === "Escape") select(undefined);
      else return;
      event.preventDefault();
    };
  }
  const picture = svg("svg", { viewBox: `${left} 0 ${width} ${height}`, width },
    edges.map((e) => e.element), boxes.map((box) => box.element));
  const canvas = h("div", { class: "canvas scrolls", tabindex: -1, onclick: () => select(undefined, { replace: false }) }, picture);
  const scales = ["100%", "60%", "30%"];
  const zooms = tabs(scales, (zoom) => change({ zoom: zoom === scales[0] ? null : parseInt(zoom) }));

  function zoomTo(scale) {
    const middle = (canvas.scrollTop + canvas.clientHeight / 2) / canvas.scrollHeight;
    picture.setAttribute("width", (width * parseInt(scale)) / 100);
    canvas.scrollTop = middle * canvas.scrollHeight - canvas.clientHeight / 2;
  }

  function reveal(box) {
    const [inner, outer] = [box.element, canvas].map((element) => element.getBoundingClientRect());
    const toCentre = (start, end) =>
      inner[start] >= outer[start] && inner[end] <= outer[end] ? 0 : (inner[start] + inner[end] - outer[start] - outer[end]) / 2;
    canvas.scrollBy(toCentre("left", "right"), toCentre("top", "bottom"));
  }

  let chosen;
  function choose(box, node) {
    chosen = node ? data.graph[node.box] : box;
    for (const other of boxes) {
      other.element.classList.toggle("chosen", other === chosen);
      other.element.tabIndex = other === (chosen ?? boxes[0]) ? 0 : -1;
    }
    for (const { from, to, element } of edges) element.classList.toggle("near", from === chosen || to === chosen);
    facts.replaceChildren(h("div", {}, node ? undrawnFacts(node) : box ? boxFacts(box) : nativeFacts()));
    if (chosen) reveal(chosen);
  }

  const kinds = Map.groupBy(boxes, (box) => box.kind);
  const summary = [plural(kinds.get("kernel")?.length ?? 0, "kernel call"), plural(kinds.get("native")?.length ?? 0, "native op")];
  const legend = boxes.some((box) => box.after.length) ? "; a dashed edge orders a read after a write" : "";
  const bar = h("div", { class: "bar" },
    h("h2", {}, "Graph"), h("small", {}, `${summary.join(", ")}; views are not drawn${legend}`), h("div", { class: "end" }, zooms.element));
  let shown = { scale: scales[0] };
  return {
    title: "Graph",
    elements: [h("div", { class: "columns" }, h("div", { class: "column" }, bar, canvas), splitter(facts), facts)],
    apply({ box, node, zoom = "100" }) {
      const scale = must(scales.find((own) => own === `${zoom}%`), `zoom of ${zoom}%`);
      const chosen = box && must(item(boxes, box), `box ${box}`);
      const undrawn = node && must(data.undrawn.find((own) => own.node === node), `node "${node}"`);
      zooms.press(scale);
      if (scale !== shown.scale) zoomTo(scale);
      if (`${box} ${node}` !== shown.choice) choose(chosen, undrawn);
      shown = { scale, choice: `${box} ${node}` };
    },
    matches(query) {
      const found = graphMatches(query);
      const matching = new Set(found.map(({ to }) => to.box));
      for (const box of boxes) box.element.classList.toggle("match", matching.has(box.at));
      return found.map(({ rank, to }) => ({
        rank,
        params: { box: null, node: null, ...to },
        visit: () => chosen && reveal(chosen),
        isShown: () => shown.choice === `${to.box} ${to.node}` && (!chosen || isInSight(chosen.element, canvas)),
      }));
    },
  };
}
