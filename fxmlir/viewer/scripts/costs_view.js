// A table of the kernels, and with a profile of the native ops too, that sorts by any column.

function costRows() {
  const estimates = (kernel) => kernel && { href: href(`kernel/${kernel.label}`), before: kernel.before.bytes };
  if (!profile)
    return data.kernels.map((kernel) => {
      const source = data.lines[kernel.calls[0].places[0]?.[0]]?.at;
      return { name: kernel.label, calls: kernel.calls.length, bytes: kernel.after.bytes, source, ...estimates(kernel) };
    });
  return profile.rows.map((row) => {
    const box = data.graph.find((own) => own.name === row.name && own.nodes[0] === row.nodes[0]);
    const link = box && { href: href("graph", { box: box.at }) };
    return { ...row, source: row.sources[0], ...link, ...estimates(kernelNamed(row.kernel)) };
  });
}

function costsView() {
  const speed = (rate) => `${size(rate)}/s, ${percent(rate / profile.copy_bytes_per_second)}`;
  const columns = [
    ...(profile
      ? [["seconds", "Time", duration], ["share", "Share", percent], ["eager_seconds", "Eager", duration], ["bytes_per_second", "Speed, of a copy", speed]]
      : []),
    ["bytes", "Bytes", size],
    ...(profile ? [] : [["before", "Bytes in eager", size]]),
    ["calls", "Calls", count],
  ];
  const rows = costRows();
  for (const row of rows)
    row.element = h("tr", {},
      h("th", { scope: "row" }, row.href ? h("a", { href: row.href }, shortOp(row.name)) : shortOp(row.name)),
      columns.map(([key, , format]) => h("td", {}, row[key] == null ? "–" : format(row[key]))),
      h("td", { class: "place", title: row.source }, row.source && (lineOf(row.source) ?? row.source)));
  const headers = columns.map(([key, title]) =>
    h("th", { "data-key": key }, h("button", { onclick: () => change({ sort: key, hit: null }) }, title)));
  const body = h("tbody");
  const note = profile
    ? `measured on ${profile.device}, where a large copy moves ${size(profile.copy_bytes_per_second)}/s`
    : "estimates at the example sizes; fxmlir profile adds times";
  return {
    title: "Costs",
    elements: [
      h("div", { class: "bar" }, h("h2", {}, "Costs"), h("small", {}, note)),
      h("div", { class: "table scrolls" },
        h("table", {}, h("thead", {}, h("tr", {}, h("th", {}, profile ? "Kernel or op" : "Kernel"), headers, h("th", { class: "place" }, "Source"))), body)),
    ],
    apply({ sort = columns[0][0] }) {
      must(columns.find(([key]) => key === sort), `column "${sort}"`);
      for (const header of headers) header.ariaSort = header.dataset.key === sort ? "descending" : null;
      body.replaceChildren(...rows.sort((a, b) => b[sort] - a[sort]).map((row) => row.element));
    },
    matches(query) {
      return rows.flatMap(({ element, name, kernel, source, nodes }) => {
        const rank = query ? rankIn([name, kernel, source, nodes].join(" ").toLowerCase(), query) : -1;
        element.className = rank < 0 ? "" : "lit";
        const visit = () => {
          for (const row of rows) row.element.classList.toggle("current", row.element === element);
          element.scrollIntoView({ block: "center" });
        };
        return rank < 0 ? [] : { rank, visit };
      });
    },
  };
}
