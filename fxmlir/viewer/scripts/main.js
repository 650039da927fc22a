// Shows what the address names, and searches it.
//
// A view has a `title` and its `elements`. `apply(params)` brings it in line with the address, and
// `matches(query)` marks what it finds. Each match has a `rank`, the lowest being the best, `visit`,
// which scrolls to it, `isShown`, and in the graph the `params` that choose it. A view with folds
// gives those that are open as `folds()`, and `unfold` opens them again.

const hasCosts = Boolean(profile) || data.kernels.length > 0;
const HOME = data.graph.length ? "graph" : data.passes.length ? `pass/${data.passes.length - 1}` : "costs";
const places = new Map(); // of each entry of the history that has been left
let shown = {}; // its view, path, entry, and what it was last searched for
let found = [];

function viewAt(path) {
  const [, kind, name] = path.match(/^([^/]*)\/?(.*)$/);
  if (path === "graph" && data.graph.length) return graphView();
  if (path === "costs" && hasCosts) return costsView();
  if (kind === "kernel") return kernelView(must(kernelNamed(name), `kernel "${name}"`));
  if (kind === "pass") return must(item(data.passes, name), `pass "${name}"`) && passView(Number(name));
  return must(undefined, `view "${path}"`);
}

function showElements(elements) {
  $("main").replaceChildren(...(data.failure ? [h("pre", { class: "failure" }, data.failure)] : []), ...elements);
}

function search(query) {
  found = shown.view.matches(query).sort((a, b) => a.rank - b.rank);
}

/** For a view whose rows have moved. It stays where it is. */
const searchAgain = () => search(new Query(address().params.q));

/** Searches again if the text or what is shown has changed, and gives the match that is asked for. */
function showMatch(params) {
  const { q, hit = "0", tab, call, sort, reverse, wide } = params;
  const query = new Query(q);
  const searched = JSON.stringify([query.text, tab, call, sort, reverse, wide]);
  if (searched !== shown.searched) search(query);
  const match = item(found, hit);
  if (searched !== shown.searched || hit !== shown.hit) match?.visit();
  Object.assign(shown, { searched, hit });
  const elsewhere = query.text && !match && shown.path !== "graph" && graphMatches(query).length > 0;
  $("#found").replaceChildren(
    !query.text ? "" : match ? `${Number(hit) + 1} of ${count(found.length)}` : "no match",
    ...(elsewhere ? [" here; ", h("a", { href: href("graph", { q }) }, "see the graph")] : []));
  return match;
}

async function showAddress() {
  const { path: given, params } = address();
  const [path, hash] = [given || HOME, location.hash];
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  const entry = history.state.id;
  const isOtherEntry = entry !== shown.entry;
  const isFirst = shown.entry === undefined;
  const place = isOtherEntry ? places.get(entry) : undefined;
  if (isOtherEntry) places.set(shown.entry, placeIn(shown.view));
  try {
    if (path !== shown.path) {
      shown = { view: await viewAt(path), path };
      showElements(shown.view.elements);
    }
    await shown.view.apply(params);
    if (place?.folds) {
      shown.view.unfold?.(place.folds);
      shown.searched = undefined;
    }
    const match = showMatch(params);
    // A search that has chosen nothing yet chooses its match.
    if (match?.params && !params.box && !params.node && location.hash === hash) change(match.params);
    document.title = `${shown.view.title} · ${data.title}`;
  } catch (error) {
    if (!(error instanceof BadAddress)) throw error;
    [shown, found] = [{}, []];
    showElements([h("p", { class: "missing", role: "alert" }, error.message, " ", h("a", { href: href(HOME) }, "Go to the start."))]);
    document.title = `Not found · ${data.title}`;
  }
  if (place) returnTo(place);
  else if (isOtherEntry && !isFirst) keepFocus();
  shown.entry = entry;
  const here = path.replace(/(?<=^kernel\/).*/, (name) => kernelNamed(name)?.label);
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === `#${here}`);
}

/** One change is shown at a time. The body's `data-shown` says which was the last. */
let showing = Promise.resolve();
function update() {
  delete document.body.dataset.shown;
  const { q = "" } = address().params;
  if ($("#search").value !== q) $("#search").value = q;
  const mine = (showing = showing.then(showAddress).catch(reportError).then(() => {
    if (mine === showing) document.body.dataset.shown = location.hash;
  }));
}

/** Goes to another match, or back to this one if it has been left. */
function step(by) {
  if (!found.length) return;
  const now = Number(address().params.hit ?? 0);
  const hit = !found[now] ? 0 : found[now].isShown() ? (now + by + found.length) % found.length : now;
  shown.hit = undefined;
  change({ hit: hit || null, ...found[hit].params });
}

function drawHeader() {
  const figure = (label, before, after, format) =>
    h("span", { class: "figure" }, h("small", {}, label), before != null && `${format(before)} → `, h("b", {}, format(after)));
  $("#title").append(data.title);
  fill($("#totals"), {}, [
    data.before && figure("Launches", data.before.launches, data.after.launches, count),
    data.before && figure("Bytes moved", data.before.bytes, data.after.bytes, size),
    profile && figure("Time of a whole call", profile.eager_seconds, profile.seconds, duration),
  ]);
}

function drawNavigation() {
  const cost = (kernel) => (profile ? (kernel.timing?.seconds ?? 0) : kernel.after.bytes);
  fill($("nav"), {}, [
    data.graph.length > 0 && h("a", { href: "#graph" }, h("span", {}, "Graph")),
    hasCosts && h("a", { href: "#costs" }, h("span", {}, "Costs")),
    section("Passes", data.passes.map((stage, at) =>
      h("a", { href: `#pass/${at}`, title: stage.file },
        h("span", {}, stage.name),
        h("small", {}, plural(stage.ops, "op")),
        h("small", { class: "time" }, stage.seconds !== null && duration(stage.seconds))))),
    section(`Kernels, by ${profile ? "time" : "bytes"}`, data.kernels.toSorted((a, b) => cost(b) - cost(a)).map((kernel) =>
      h("a", { href: `#kernel/${kernel.label}`, title: `${kernel.label}: ${kernel.ops.join(" ")}` },
        h("span", { class: "whole" }, h("span", { class: "dot", style: hue(kernel.name) }), kernel.label),
        h("small", { class: "whole below" }, `${(profile ? duration : size)(cost(kernel))} in ${plural(kernel.calls.length, "call")}`)))),
  ]);
}

drawHeader();
drawNavigation();
// The start of a search is a step in the history, so Back leads to the view from before it.
$("#search").oninput = ({ target }) =>
  change({ q: target.value, hit: null, ...(target.value && { box: null, node: null }) }, { replace: Boolean(address().params.q) });
$("#search").onkeydown = (event) => {
  if (event.key === "Enter") showing.then(() => step(event.shiftKey ? -1 : 1));
};
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== $("#search")) {
    event.preventDefault();
    $("#search").select();
  }
});
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.getAttribute("href"));
});
history.scrollRestoration = "manual";
addEventListener("popstate", update);
addEventListener("addresschange", update);
if (!location.hash) history.replaceState(history.state, "", href(HOME));
update();
