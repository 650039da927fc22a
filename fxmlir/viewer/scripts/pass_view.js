// The IR after one pass, and what the pass changed.

async function passView(index) {
  const [stage, previous] = [data.passes[index], data.passes[index - 1]];
  const text = await unpack(stage.text);
  const rows = rowsOf(text, "mlir");
  const changes = previous && diff(rowsOf(await unpack(previous.text), "mlir"), rows);
  const total = (change) => count(changes.filter((row) => row.change === change).length);
  const opened = new Set();
  const code = new Code({ onunfold: (first) => (opened.add(first), refresh()) });
  const titles = changes ? ["Changes", "Whole IR"] : ["Whole IR"];
  const modes = tabs(titles, (tab) => change({ tab, hit: null }));
  let mode, query = "";
  const refresh = () =>
    code.show(mode === "Changes" ? folded(changes, spelledFor(changes, query), opened) : rows, "mlir", text);
  const bar = h("div", { class: "bar" },
    h("h2", {}, stage.name),
    h("small", {}, changes ? `fxmlir-opt ${previous.file} --${stage.name}  →  ${stage.file}` : stage.file),
    changes && [h("span", { class: "plus" }, `+${total("added")}`), h("span", { class: "minus" }, `−${total("removed")}`)],
    h("div", { class: "end" }, changes && modes.element, code.copyButton));
  return {
    title: stage.name,
    elements: [bar, code.element],
    apply({ tab = titles[0], q = "" }) {
      must(titles.find((title) => title === tab), `tab "${tab}" for this pass`);
      const isStale = tab !== mode || (tab === "Changes" && q.toLowerCase() !== query);
      [mode, query] = [tab, q.toLowerCase()];
      modes.press(tab);
      if (isStale) refresh();
    },
    matches: (query) => code.matches(query),
  };
}
