// The IR after one pass, and what the pass changed.

async function passView(index) {
  const [stage, previous] = [data.passes[index], data.passes[index - 1]];
  const text = await unpack(stage.text);
  const rows = rowsOf(text, "mlir");
  const changes = previous && diff(rowsOf(await unpack(previous.text), "mlir"), rows);
  const total = (change) => count(changes.filter((row) => row.change === change).length);
  const code = new Code({ onunfold: (start) => (opened.add(start), refresh(), searchAgain()) });
  const titles = changes ? ["Changes", "Whole IR"] : ["Whole IR"];
  const modes = tabs(titles, (tab) => change({ tab, hit: null }));
  let mode;
  let query = new Query();
  let opened = new Set();

  function refresh() {
    if (mode !== "Changes") return code.show(rows, "mlir", text);
    const shown = folded(changes, query, opened);
    code.show(shown, "mlir", diffText(shown, previous.file, stage.file));
  }

  const bar = h("div", { class: "bar" },
    h("h2", {}, stage.name),
    h("small", {}, stage.file),
    changes && [h("span", { class: "plus" }, `+${total("added")}`), h("span", { class: "minus" }, `−${total("removed")}`)],
    h("div", { class: "end" }, changes && modes.element, code.copyButton));
  const origin = h("div", { class: "bar origin" },
    stage.command
      ? [h("small", {}, "In the dump folder, this prints it:"), h("code", { class: "command" }, stage.command)]
      : h("small", {}, `Not a pass: ${stage.note}.`));
  return {
    title: stage.name,
    elements: [bar, origin, code.element],
    apply({ tab = titles[0], q }) {
      must(titles.find((title) => title === tab), `tab "${tab}" for this pass`);
      const wanted = new Query(q);
      const isStale = tab !== mode || (tab === "Changes" && wanted.text !== query.text);
      [mode, query] = [tab, wanted];
      modes.press(tab);
      if (isStale) refresh();
    },
    matches: (query) => code.matches(query),
    folds: () => [...opened],
    unfold(starts) {
      opened = new Set(starts);
      refresh();
    },
  };
}
