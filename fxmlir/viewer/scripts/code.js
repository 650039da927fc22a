// A pane of code. All its text is in the page, so that any part of it can be selected and copied.
// To keep that cheap it comes in chunks, each of them plain text until it is first in sight.

class Code {
  static HEIGHT = 18; // of a row, as in the style sheet
  static CHUNK = 100;

  constructor({ onhover, onunfold } = {}) {
    Object.assign(this, { onhover, onunfold, rows: [], chunks: [], query: new Query() });
    this.sheet = h("div", { class: "sheet" });
    this.element = h("div", { class: "code scrolls", tabindex: 0, onscroll: () => this.paint() }, this.sheet);
    this.element.onkeydown = (event) => {
      if (event.key !== "a" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      getSelection().selectAllChildren(this.sheet);
    };
    this.copyButton = h("button", { class: "copy", onclick: () => this.copy() }, "Copy");
    new ResizeObserver(() => this.paint()).observe(this.element);
  }

  /** `text` is what the button copies. */
  show(rows, language, text) {
    Object.assign(this, { rows, language, text, current: undefined });
    const digits = String(rows.findLast((row) => row.number)?.number ?? 0).length;
    const widest = rows.reduce((most, row) => Math.max(most, row.text.length), 0);
    this.sheet.style.cssText = `--gutter: ${digits + 3}ch; min-width: ${widest + digits + 20}ch`;
    this.chunks = [];
    for (let at = 0; at < rows.length; at += Code.CHUNK) {
      const part = rows.slice(at, at + Code.CHUNK);
      // Browsers disagree on how to copy a line break that ends a block, so blank rows end none.
      const end = part.findLastIndex((row) => row.text) + 1;
      const text = part.slice(0, end).filter((row) => !row.hidden).map((row) => row.text).join("\n");
      const plain = [h("div", { class: "plain" }, text), part.slice(end).map((row) => this.drawRow(row))];
      const element = h("div", { class: "chunk", style: `height: ${part.length * Code.HEIGHT}px` }, plain);
      this.chunks.push({ rows: part, element });
    }
    this.sheet.replaceChildren(...this.chunks.map((chunk) => chunk.element));
    this.paint();
  }

  /** Colours the chunks in sight, but none in which a selection starts or ends: it would be lost. */
  paint() {
    const { scrollTop, clientHeight } = this.element;
    const chunkAt = (y) => Math.max(Math.floor(y / Code.HEIGHT / Code.CHUNK), 0);
    const { isCollapsed, anchorNode, focusNode } = getSelection();
    for (const chunk of this.chunks.slice(chunkAt(scrollTop - 200), chunkAt(scrollTop + clientHeight + 200) + 1)) {
      const holdsSelection = !isCollapsed && [anchorNode, focusNode].some((node) => chunk.element.contains(node));
      if (chunk.query === this.query.text || holdsSelection) continue;
      chunk.element.replaceChildren(...chunk.rows.map((row) => this.drawRow(row)));
      chunk.query = this.query.text;
    }
  }

  drawRow(row) {
    if (row.hidden) {
      const attributes = { class: "row fold", onclick: () => (this.element.focus(), this.onunfold(row.start)) };
      return h("button", { ...attributes, "data-gutter": "" }, `${count(row.hidden.length)} unchanged lines`);
    }
    const attributes = {
      class: ["row", row.change, row === this.current && "current"].filter(Boolean).join(" "),
      "data-gutter": row.number,
      "data-source": row.source,
      onmouseenter: () => this.onhover?.(row.source),
    };
    return h("div", attributes, row.text ? highlight(row.text, this.language, this.query) : h("br"));
  }

  async copy() {
    if (navigator.clipboard) await navigator.clipboard.writeText(this.text);
    else {
      // A page that is served without TLS has only this way.
      const write = (event) => (event.preventDefault(), event.clipboardData.setData("text/plain", this.text));
      document.addEventListener("copy", write, { once: true });
      document.execCommand("copy");
    }
    this.copyButton.textContent = "Copied";
    setTimeout(() => (this.copyButton.textContent = "Copy"), 1500);
  }

  /** Marks what is searched for, and gives a match for each row that has it. */
  matches(query) {
    this.query = query;
    this.choose(undefined);
    return this.rows.flatMap((row, at) => {
      const rank = query.rankIn(row.text);
      if (rank < 0) return [];
      const defined = row.text.toLowerCase().match(/^[+-]?\s*%?([\w.$-]+)(:\d+)? =/)?.[1];
      const top = at * Code.HEIGHT;
      const visit = () => {
        const { clientHeight, clientWidth } = this.element;
        this.element.scrollTo((query.spans(row.text)[0].end + 14) * 7.3 - clientWidth, top - clientHeight / 3);
        this.choose(at);
      };
      const isShown = () => {
        const { scrollTop, clientHeight } = this.element;
        return top >= scrollTop && top + Code.HEIGHT <= scrollTop + clientHeight;
      };
      return { rank: defined === (query.value ?? query.text) ? -1 : rank, visit, isShown };
    });
  }

  choose(at) {
    this.current = this.rows[at];
    this.sheet.querySelector(".current")?.classList.remove("current");
    this.paint();
    this.chunks[Math.floor(at / Code.CHUNK)]?.element.children[at % Code.CHUNK]?.classList.add("current");
  }
}
