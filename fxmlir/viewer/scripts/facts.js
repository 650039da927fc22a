// What the side panels say of a box or a kernel.

const section = (title, entries) => entries?.length > 0 && [h("h3", {}, title), entries];
const line = (text) => h("div", {}, h("code", {}, text));
const frame = ({ at, code }) => [h("small", {}, at.split(/(?<=\/)/).map((part) => [part, h("wbr")])), h("code", {}, code)];
const boxLink = (box, ...content) => h("a", { href: href("graph", { box: box.at }) }, content);

/** The model's line, with its stack behind a click. */
function placeEntry([own, ...stack], onhover) {
  const source = lineOf(data.lines[own].at);
  return h("div", { class: "entry", "data-source": source, onmouseenter: () => onhover?.(source) },
    frame(data.lines[own]),
    stack.length > 1 && h("details", {},
      h("summary", {}, `stack of ${stack.length}`),
      stack.toReversed().map((at) => h("div", { class: "entry" }, frame(data.lines[at])))));
}

function inputEntry({ name, type, box }) {
  const producer = data.graph[box];
  const title = h("code", {}, name);
  return h("div", { class: "entry read" },
    producer ? boxLink(producer, title) : title,
    h("small", {}, type, producer && producer.kind !== "input" && `, from ${shortOp(producer.name)}`));
}
const resultEntry = ({ name, type }) => h("div", { class: "entry" }, h("code", {}, name), h("small", {}, type));

/** Why a kernel does not include what feeds it, be that a kernel or a native op. */
function apartFromProducers(box) {
  const natives = box.from.map((at) => data.graph[at]).filter((producer) => producer.kind === "native");
  const byReason = Map.groupBy(natives, (producer) => producer.reasons[0]);
  return section("Apart from its producers", [
    ...Array.from(byReason, ([reason, producers]) =>
      h("p", {}, producers.map((p, at) => [at > 0 && ", ", boxLink(p, p.nodes[0])]), ": left to PyTorch", reason && ` (${reason})`)),
    ...box.reasons.map((reason) => h("p", {}, reason)),
  ]);
}

function meters(title, eager, fused, format) {
  const most = Math.max(eager, fused) || 1;
  const meter = (label, value) =>
    value !== null && h("div", { class: `meter ${label}` },
      h("small", {}, label), h("i", { style: `width: ${(100 * value) / most}%` }), h("span", {}, format(value)));
  return section(title, [meter("eager", eager), meter("fused", fused)]);
}

const timingFacts = (timing) =>
  timing && [
    meters(`Time, in ${plural(timing.calls, "call")}`, timing.eager_seconds, timing.seconds, duration),
    h("small", { class: "speed" },
      `${percent(timing.share)} of all; ${timing.shapes}`,
      timing.of_limit !== null && `; ${percent(timing.of_limit)} of the limit of ${timing.bound}`),
  ];
