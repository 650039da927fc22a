// Building the page. Whatever comes from the data enters it as a text node, never as markup.

const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (value != null) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Whether some of an element can be seen in the one that scrolls it. */
function isInSight(element, scroller) {
  const [inner, outer] = [element, scroller].map((own) => own.getBoundingClientRect());
  return inner.bottom > outer.top && inner.top < outer.bottom && inner.right > outer.left && inner.left < outer.right;
}

/** Buttons of which one is pressed. */
function tabs(titles, onchoose) {
  const buttons = titles.map((title) => h("button", { onclick: () => onchoose(title) }, title));
  const press = (title) => buttons.forEach((button) => button.setAttribute("aria-pressed", button.textContent === title));
  return { element: h("div", { class: "tabs" }, buttons), press };
}

/** A bar by which `pane` is resized, with the pointer or the arrow keys. It lies beside the pane. */
function splitter(pane) {
  const bar = h("div", { class: "splitter", role: "separator", tabindex: 0, "aria-label": "Resize" });
  const isStacked = () => getComputedStyle(bar.parentNode).flexDirection === "column";
  const extent = () => (isStacked() ? pane.offsetHeight : pane.offsetWidth);
  function resize(from, step) {
    const direction = bar.previousSibling === pane ? 1 : -1;
    pane.style.flex = `0 1 ${Math.max(from + direction * step, 0)}px`;
  }
  bar.onpointerdown = (down) => {
    const from = extent();
    down.preventDefault();
    bar.setPointerCapture(down.pointerId);
    bar.onpointermove = (move) => resize(from, isStacked() ? move.clientY - down.clientY : move.clientX - down.clientX);
  };
  bar.onlostpointercapture = () => (bar.onpointermove = null);
  bar.onkeydown = (event) => {
    const step = { ArrowLeft: -40, ArrowUp: -40, ArrowRight: 40, ArrowDown: 40 }[event.key];
    if (step) resize(extent(), step);
  };
  return bar;
}
