// What a pass changed, as rows.

/**
 * What must stay the same for a row to count as unchanged. Values go by their nodes, since the
 * printer's suffixes shift whenever an op comes or goes. A native op is the same whatever makes its
 * operands, and whatever reason it has been given for staying native.
 */
function keysOf(rows) {
  const values = new Map();
  return rows.map(({ text, scope, node }) => {
    const defined = text.match(/^\s*(%[\w.$-]+)/)?.[1];
    if (defined) values.set(defined, `%${node}`);
    if (text.includes('fx.node = "')) text = text.replace(/"\(%[^)]*\)/, '"()').replace(/, fx\.reason = "(?:[^"\\]|\\.)*"/, "");
    return scope + text.replace(SSA, (name) => values.get(name) ?? name);
  });
}

/** Patience diff: pairs the nth copy of a row with the nth, and keeps the longest run in order. */
function pairsInOrder(before, after) {
  const places = Map.groupBy(before.keys(), (at) => before[at]);
  for (const found of places.values()) found.reverse();
  const piles = [];
  after.forEach((key, to) => {
    const from = places.get(key)?.pop();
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
  return pairs.reverse();
}

/** An op that has only changed its place is shown once, where it is now. */
function withoutMoves(rows) {
  const removed = Map.groupBy(rows.filter((row) => row.change === "removed" && row.node), (row) => row.key);
  const moved = new Set();
  for (const row of rows) {
    const old = row.change === "added" && removed.get(row.key)?.shift();
    if (old) (row.change = undefined), moved.add(old);
  }
  return rows.filter((row) => !moved.has(row));
}

/** Puts each removed op just before the first op of its function that stands for its node. */
function besideReplacements(rows) {
  const heirs = new Map();
  for (const row of rows.filter((row) => row.change === "added")) {
    const replaced = row.text.match(/fx\.replaces = \[([^\]]*)\]/)?.[1].match(/[^", ]+/g) ?? [];
    for (const node of [row.node, ...replaced])
      if (node && !heirs.has(`${row.scope} ${node}`)) heirs.set(`${row.scope} ${node}`, row);
  }
  const heirOf = (row) => (row.change === "removed" ? heirs.get(`${row.scope} ${row.node}`) : undefined);
  const replaced = Map.groupBy(rows, heirOf);
  return rows.flatMap((row) => (heirOf(row) ? [] : [...(replaced.get(row) ?? []), row]));
}

/** Each row starts with its sign, so that a selection of them is a diff too. */
function diff(before, after) {
  const [old, now] = [keysOf(before), keysOf(after)];
  const rows = [];
  let [i, j] = [0, 0];
  for (const { from, to } of pairsInOrder(old, now)) {
    for (; i < from; i++) rows.push({ ...before[i], key: old[i], number: "", change: "removed" });
    for (; j < to; j++) rows.push({ ...after[j], key: now[j], change: "added" });
    if (i++ < before.length) rows.push(after[j++]);
  }
  const signed = (row) => ({ ...row, text: ({ added: "+", removed: "-" }[row.change] ?? " ") + row.text });
  return besideReplacements(withoutMoves(rows)).map(signed);
}

/** Folds each long run of rows that are far from a change and from what is searched for, unless its start is `opened`. */
function folded(rows, query, opened, context = 3) {
  const near = new Uint8Array(rows.length);
  rows.forEach((row, at) => {
    if (row.change || query.rankIn(row.text) >= 0)
      near.fill(1, Math.max(at - context, 0), at + context + 1);
  });
  const shown = [];
  for (let at = 0, end; at < rows.length; at = end) {
    for (end = at + 1; !near[at] && end < rows.length && !near[end]; ) end++;
    const run = rows.slice(at, end);
    shown.push(...(run.length > context && !opened.has(at) ? [{ text: "", hidden: run, start: at }] : run));
  }
  return shown;
}

/** Rows from `folded`, as the text that they show. */
function diffText(rows, from, to) {
  const lines = rows.map((row) => (row.hidden ? `@@ ${count(row.hidden.length)} unchanged lines @@` : row.text));
  return [`--- ${from}`, `+++ ${to}`, ...lines, ""].join("\n");
}
