// What is searched for. Case, the spaces around it and a leading `torch.ops.` do not count.

class Query {
  constructor(typed = "") {
    this.text = typed.trim().toLowerCase().replace(/^torch\.ops\.(?:fxmlir\.)?(?=.)/, "");
    /** `%add_8` names one value, so it finds neither `%add_80` nor `%add`. */
    this.value = this.text.match(/^%([\w.$#-]+)$/)?.[1];
  }

  /** Where a text has it, and whether as a whole name. A value's node may stand in quotes. */
  spans(text) {
    const lower = text.toLowerCase();
    const joins = (at) => /\w\w/.test(lower.slice(Math.max(at - 1, 0), at + 1));
    const found = [];
    for (const wanted of [this.text, this.value && `"${this.value}"`].filter(Boolean))
      for (let start = lower.indexOf(wanted); start >= 0; start = lower.indexOf(wanted, start + 1)) {
        const end = start + wanted.length;
        found.push({ start, end, isWhole: !joins(start) && !joins(end) });
      }
    return this.value ? found.filter((span) => span.isWhole) : found;
  }

  /** 0 where it is a whole name in `text`, 1 where it is part of one, and otherwise -1. */
  rankIn(text) {
    const spans = this.spans(text);
    return spans.some((span) => span.isWhole) ? 0 : spans.length ? 1 : -1;
  }

  /** The node of the value that it names: `add` for `%add.2`, if a dump has that many. */
  get node() {
    const [, node, number = 0] = this.value?.match(/^(.*?)(?:\.(\d+))?(?:#\d+)?$/) ?? [];
    return number <= (data.lastValues?.[node] ?? 0) ? node : undefined;
  }
}
