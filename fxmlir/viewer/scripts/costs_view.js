// A table of the kernels, and with a profile of the native ops too, that sorts by any column.

function costRows() {
  const estimates = (kernel) => kernel && { href: href(`kernel/${kernel.label}`), before: kernel.before.bytes };
  if (!profile)
    return data.kernels.map((kernel) => {
      const sources = [...new Set(kernel.calls.flatMap((box) => box.places.map(([own]) => data.lines[own].at)))];
      const names = { name: kernel.label, kernel: kernel.name, nodes: kernel.calls.flatMap((box) => box.nodes) };
      return { ...names, calls: kernel.calls.length, bytes: kernel.after.bytes, sources, source: sources[0], ...estimates(kernel) };
    });
  return profile.rows.map((row) => {
    const box = data.graph.find((own) => own.name === row.name && own.nodes[0] === row.nodes[0]);
    const link = box && { href: href("graph", { box: box.at }) };
    return { ...row, source: row.sources[0], ...link, ...estimates(kernelNamed(row.kernel)) };
  });
}

/** Why the header's figure is not the sum of the rows. */
function costsNotes(rows) {
  const sum = (key) => rows.reduce((total, row) => total + row[key], 0);
  if (!profile)
    return [
      `These kernels move ${size(sum("bytes"))}, and the ops left to PyTorch the rest of the header's ${size(data.after.bytes)}.`,
      "All are estimates at the example sizes; fxmlir profile adds times.",
    ];
  return [
    `The rows add up to ${duration(sum("seconds"))}, and a whole call, as in the header, takes ${duration(profile.seconds)}.`,
    "They are measured in different calls: timing a step by itself adds microseconds to it, and checking the inputs is in no row.",
    "On a busy machine they can be far apart.",
    ...profile.advice.map((text) => `To try: ${text}`),
  ];
}

/** Texts rise, with `a.py:9` before `a.py:10`, and numbers fall. A row that has none is last. */
function sortRows(rows, key, isAscending) {
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  const known = rows.filter((row) => row[key] != null);
  known.sort((a, b) => (isAscending ? compare(a[key], b[key]) : compare(b[key], a[key])));
  return [...known, ...rows.filter((row) => row[key] == null)];
}

function costsView() {
  const figures = [
    ...(profile
      ? [["seconds", "Time", duration], ["share", "Share", percent], ["eager_seconds", "Eager", duration], ["of_limit", "Of the limit", percent]]
      : []),
    ["bytes", "Bytes", size],
    ...(profile ? [] : [["before", "Bytes in eager", size]]),
    ["calls", "Calls", count],
  ];
  const columns = [["title", profile ? "Kernel or op" : "Kernel"], ...figures, ["place", "Source"]];
  const rows = costRows().map((row) => ({ ...row, title: shortOp(row.name), place: row.source && (lineOf(row.source) ?? row.source) }));
  for (const row of rows)
    row.element = h("tr", {},
      h("th", { scope: "row" }, row.href ? h("a", { href: row.href }, row.title) : row.title),
      figures.map(([key, , format]) => h("td", {}, row[key] == null ? "–" : format(row[key]))),
      h("td", { class: "place", title: row.sources.join("\n") }, row.place, row.sources.length > 1 && ` and ${row.sources.length - 1} more`));
  let sorted = { rows };
  const sortBy = (key) => change({ sort: key, reverse: key === sorted.key && !sorted.isReversed ? 1 : null, hit: null });
  const headers = columns.map(([key, title]) =>
    h("th", { "data-key": key, class: key === "place" ? key : null }, h("button", { onclick: () => sortBy(key) }, title)));
  const body = h("tbody");
  const table = h("div", { class: "table scrolls", tabindex: 0 }, h("table", {}, h("thead", {}, h("tr", {}, headers)), body));
  return {
    title: "Costs",
    elements: [h("div", { class: "bar" }, h("h2", {}, "Costs"), h("small", { class: "notes" }, costsNotes(rows).join(" "))), table],
    apply({ sort = figures[0][0], reverse }) {
      const [key, , format] = must(columns.find(([key]) => key === sort), `column "${sort}"`);
      const isReversed = Boolean(reverse);
      if (key === sorted.key && isReversed === sorted.isReversed) return;
      const isAscending = format ? isReversed : !isReversed;
      const direction = isAscending ? "ascending" : "descending";
      sorted = { key, isReversed, rows: sortRows(rows, key, isAscending) };
      for (const header of headers) header.ariaSort = header.dataset.key === key ? direction : null;
      body.replaceChildren(...sorted.rows.map((row) => row.element));
    },
    matches(query) {
      return sorted.rows.flatMap(({ element, name, kernel, sources, nodes }) => {
        const ops = kernelNamed(kernel)?.calls.flatMap((box) => box.ops);
        const inText = query.rankIn([name, kernel, sources, nodes, ops].join(" "));
        const rank = query.value ? (nodes.includes(query.node) ? 0 : -1) : inText;
        element.className = rank < 0 ? "" : "lit";
        const visit = () => {
          for (const row of rows) row.element.classList.toggle("current", row.element === element);
          element.scrollIntoView({ block: "center" });
        };
        return rank < 0 ? [] : { rank, visit, isShown: () => isInSight(element, table) };
      });
    },
  };
}
