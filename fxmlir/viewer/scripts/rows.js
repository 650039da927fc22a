// Text as rows, and a row as coloured spans.

const SSA = /%[\w.$-]+/g;
const NUMBER = /(?<![\w.])-?(?:0x[\da-fA-F]+|\d[\d.]*(?:e[+-]?\d+)?)\b/;
const STRING = /"(?:[^"\\]|\\.)*"/;
const LANGUAGES = {
  mlir: {
    comment: /\/\/.*/,
    op: /"[\w.]+"(?=\()|\b[a-z]+\.[\w.]+\b(?! =)|\b(?:call|return|module)\b/,
    string: STRING,
    value: /[%@][\w.$#-]+/,
    type: /\b(?:tensor|vector|tuple)<[\w?]*>?|![\w.]+|\b(?:u?i|b?f)\d+\b/,
  },
  python: {
    comment: /#.*/,
    string: /'[^']*'/,
    op: /@?\b(?:tl|device)\.[\w.]+|\b(?:def|for|in|if|elif|else|import|from)\b/,
    value: /\b\w+(?= = )/,
  },
  llvm: {
    comment: /;.*/,
    string: STRING,
    value: /[%@][\w.$-]+/,
    type: /\b(?:i\d+|float|double|half|bfloat|ptr|void)\b/,
    op: /(?<== )[a-z]+|(?<=^\s*)[a-z]+\b/,
  },
  asm: {
    comment: /\/\/.*|[#;] .*|^\s*[\da-f]+:/,
    string: /<[\w+]+>/,
    value: /%\w+/,
    op: /(?<=^\s*|:\s+|@!?%\w+ )[a-z][\w.:]*/,
  },
};
const TOKENS = Object.fromEntries(
  Object.entries(LANGUAGES).map(([name, kinds]) => {
    const groups = Object.entries({ ...kinds, number: NUMBER });
    return [name, new RegExp(groups.map(([k, re]) => `(?<${k}>${re.source})`).join("|"), "g")];
  }),
);

/** A line as coloured spans, with each occurrence of `query` marked. */
function highlight(text, language, query) {
  const kinds = new Array(text.length).fill("");
  for (const token of text.matchAll(TOKENS[language])) {
    const kind = Object.keys(token.groups).find((name) => token.groups[name] !== undefined);
    kinds.fill(kind, token.index, token.index + token[0].length);
  }
  const marked = new Array(text.length).fill(false);
  for (const { start, end } of query.spans(text)) marked.fill(true, start, end);
  const parts = [];
  for (let start = 0, end = 1; start < text.length; end++) {
    if (kinds[end] === kinds[start] && marked[end] === marked[start]) continue;
    const tag = marked[start] ? "mark" : "span";
    parts.push(h(tag, { class: kinds[start] || null }, text.slice(start, end)));
    start = end;
  }
  return parts;
}

/**
 * Rows, each with its number in the file and the user's line that it came from. IR loses its
 * location references, and each row of it knows its function and its node.
 */
function rowsOf(text, language) {
  const names = text.matchAll(/^(#loc\d*) = loc\("([^"]*)"[()]/gm);
  const nodes = new Map(Array.from(names, (match) => match.slice(1)));
  const rows = [];
  let source, scope = "";
  text.trimEnd().split("\n").forEach((line, index) => {
    if (line.startsWith("#loc")) return;
    const number = index + 1;
    if (language !== "mlir") {
      source = line.match(/^\s*# (?:.*?\/)?([^/]+?:\d+)/)?.[1] ?? (line ? source : undefined);
      return rows.push({ number, text: line, source });
    }
    scope = line.match(/^\s*func\.func (@\w+)/)?.[1] ?? scope;
    const node = nodes.get(line.match(/ loc\((#loc\d*)\)(?: {2}\/\/.*)?$/)?.[1]);
    const shown = line.replace(/ loc\((?:"(?:[^"\\]|\\.)*"|[^()"]|\((?:#loc\d*)\))*\)/g, "");
    rows.push({ number, text: shown, scope, node, source: line.match(/ {2}\/\/ (?:\w+, )?(.*:\d+)$/)?.[1] });
  });
  return rows;
}
