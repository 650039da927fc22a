// One kernel: what one of its calls reads and why it stands alone, its IR, and its code.

function kernelFacts(kernel, call, onhover) {
  const { calls, before, after } = kernel;
  const box = calls[call];
  const isPartlyCited = Object.keys(box.counterparts).length < Object.keys(calls[0].counterparts).length;
  const turn = (step, label) =>
    h("button", { "aria-label": `${step < 0 ? "Previous" : "Next"} call`, onclick: () => change({ call: (call + step + calls.length) % calls.length }) }, label);
  return h("div", {},
    timingFacts(kernel.timing),
    meters(`Bytes moved, in ${plural(calls.length, "call")}`, before.bytes, after.bytes, size),
    meters("Launches", before.launches, after.launches, count),
    h("div", { class: "calls" },
      calls.length > 1 && [turn(-1, "‹"), turn(1, "›")],
      h("span", {}, `Call ${call + 1} of ${count(calls.length)}`),
      boxLink(box, "in the graph")),
    section("Source", box.places.map((place) => placeEntry(place, onhover))),
    isPartlyCited && h("p", {}, h("small", {}, "Call 1 came to this kernel from other ops. Where they differ, the listings have its names and no line.")),
    section("Reads", box.inputs.map((input, at) => inputEntry({ ...input, name: `in${at} = ${input.name}` }))),
    section("Returns", box.results.map(resultEntry)),
    apartFromProducers(box));
}

async function kernelView(kernel) {
  const onhover = (source) => {
    for (const node of document.querySelectorAll("main [data-source]"))
      node.classList.toggle("lit", node.dataset.source === source);
  };
  const [ir, code] = [new Code({ onhover }), new Code({ onhover })];
  // The operands' types would push the result's out of sight.
  const brief = (row, at) => ({ ...row, number: at + 1, text: row.text.replace(/ : \(.*\) -> /, " : ") });
  const text = await unpack(kernel.ir);
  const irRows = rowsOf(text, "mlir").map(brief);
  const listings = tabs(kernel.code.map((listing) => listing.title), (tab) => change({ tab, hit: null }));
  const pane = (name, title, own, ...more) =>
    h("div", { class: `column pane ${name}` },
      h("div", { class: "bar" }, h("h3", {}, title), more,
        h("div", { class: "end" }, own.copyButton,
          h("button", { class: "widen", onclick: () => change({ wide: address().params.wide === name ? null : name }) }, "Widen"))),
      own.element);
  const panes = { ir: pane("ir", "IR", ir), listing: pane("listing", "Code", code, listings.element) };
  const facts = h("aside", { class: "scrolls" });
  const columns = h("div", { class: "columns" }, facts, splitter(facts),
    h("div", { class: "panes" }, panes.ir, splitter(panes.ir), panes.listing));
  const ops = h("small");
  const bar = h("div", { class: "bar" },
    h("h2", {}, h("span", { class: "dot", style: hue(kernel.name) }), kernel.label),
    ops,
    h("small", { class: "end" }, `torch.ops.fxmlir.${kernel.name}`));
  let shown = {};
  return {
    title: kernel.label,
    elements: [bar, columns],
    async apply({ tab = kernel.code[0]?.title, call = "0", wide }) {
      const box = must(item(kernel.calls, call), `call ${call} of this kernel`);
      const ofCall = (rows, language) => rowsOfCall(rows, language, box, kernel.calls[0]);
      if (wide) must(Object.keys(panes).find((name) => name === wide), `pane "${wide}"`);
      columns.classList.toggle("wide", Boolean(wide));
      for (const [name, element] of Object.entries(panes)) {
        element.classList.toggle("widened", name === wide);
        element.querySelector(".widen").setAttribute("aria-pressed", name === wide);
      }
      if (call !== shown.call) {
        const focused = facts.contains(document.activeElement) && document.activeElement.ariaLabel;
        facts.replaceChildren(kernelFacts(kernel, Number(call), onhover));
        if (focused) facts.querySelector(`[aria-label="${focused}"]`).focus();
        ops.textContent = [...new Set(box.ops.map(bareOp))].join(" ");
        ir.show(ofCall(irRows, "mlir"), "mlir", text);
      }
      if (tab !== shown.tab || call !== shown.call) {
        const listing = must(kernel.code.find((l) => l.title === tab), `tab "${tab}" for this kernel`);
        const text = await unpack(listing.text);
        listings.press(tab);
        if (tab !== shown.tab) code.element.scrollTo(0, 0);
        code.show(ofCall(rowsOf(text, listing.language), listing.language), listing.language, text);
      }
      shown = { tab, call };
    },
    matches: (query) =>
      [ir, code].flatMap((own) => {
        const found = own.matches(query);
        return own.element.offsetParent ? found : [];
      }),
  };
}
