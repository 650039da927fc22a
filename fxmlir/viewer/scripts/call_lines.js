// Equal layers share one kernel, whose listings cite the nodes and the lines of its first call.
// These put another call's in their place. A node that has no counterpart gets no line.

const IR_COMMENT = / {2}\/\/ .*:\d+$/;

function irRowOfCall(row, box) {
  const counterpart = (node) => (Object.hasOwn(box.counterparts, node) ? box.counterparts[node] : undefined);
  const line = data.lines[counterpart(row.node)?.line];
  const source = line && lineOf(line.at);
  const renamed = row.text.replace(IR_COMMENT, "").replace(/(?<=%)\w+/g, (node) => counterpart(node)?.node ?? node);
  return { ...row, source, text: source ? `${renamed}  // ${source}` : renamed };
}

/** A comment stands for all nodes of its line, which may have several lines in another call. */
function tritonRowsOfCall(rows, box, first) {
  if (box === first) return rows;
  const nodesAt = Map.groupBy(Object.keys(first.counterparts), (node) => data.lines[first.counterparts[node].line]?.at);
  let source;
  return rows.map((row) => {
    const [, indent, cited] = row.text.match(/^(\s+)# (.*?:\d+)(?:: |$)/) ?? [];
    if (!cited) return { ...row, source: row.source && source };
    const positions = new Set(nodesAt.get(cited)?.map((node) => box.counterparts[node]?.line));
    const lines = Array.from(positions, (at) => data.lines[at]).filter(Boolean);
    const quoted = lines.map(({ at, code }) => (code ? `${at}: ${code}` : at));
    source = lines[0] && lineOf(lines[0].at);
    return { ...row, source, text: `${indent}# ${quoted.join("  or  ")}` };
  });
}

function rowsOfCall(rows, language, box, first) {
  if (language === "mlir") return rows.map((row) => irRowOfCall(row, box));
  return language === "python" ? tritonRowsOfCall(rows, box, first) : rows;
}
