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
  const lower = text.toLowerCase();
  for (let at = query ? lower.indexOf(query) : -1; at >= 0; at = lower.indexOf(query, at + 1))
    marked.fill(true, at, at + query.length);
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

/** 0 where `query` is a whole name in `text`, 1 where it is part of one, and otherwise -1. */
function rankIn(text, query) {
  let rank = -1;
  for (let at = text.indexOf(query); at >= 0; at = text.indexOf(query, at + 1)) {
    const joins = (left, right) => /\w\w/.test((text[left] ?? "") + (text[right] ?? ""));
    if (!joins(at - 1, at) && !joins(at + query.length - 1, at + query.length)) return 0;
    rank = 1;
  }
  return rank;
}

/** A value's name loses its `%` where only its node is named, as in Triton or a call's attributes. */
const spelledFor = (rows, query) =>
  rows.some((row) => row.text.toLowerCase().includes(query)) ? query : query.replace(/^%(?=.)/, "");
