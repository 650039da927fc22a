// What Back restores besides the address: folds, open stacks, sizes of panes, scrolling and focus.
// The view is drawn again by then, so its elements are known by their positions.

const all = (selector) => [...document.querySelectorAll(selector)];
const [SCROLLERS, RESIZABLE, DETAILS] = ["main .scrolls", "main :is(aside, .pane)", "main details"];

function pathTo(element) {
  if (!element || element === document.body) return [];
  return [...pathTo(element.parentElement), [...element.parentElement.children].indexOf(element)];
}

/** If that element is not drawn yet, as a row that was out of sight, the nearest around it. */
function focusAt(path) {
  let element = document.body;
  for (const position of path) {
    element = element.children[position];
    if (!element) break;
    element.focus({ preventScroll: true });
  }
}

function placeIn(view) {
  return {
    folds: view?.folds?.(),
    open: all(DETAILS).map((own) => own.open),
    sizes: all(RESIZABLE).map((own) => own.style.flex),
    scrolls: all(SCROLLERS).map((own) => [own.scrollLeft, own.scrollTop]),
    focus: pathTo(document.activeElement),
  };
}

/** All but the folds, which come first, since they move what a search finds. */
function returnTo(place) {
  all(DETAILS).forEach((own, at) => (own.open = place.open[at]));
  all(RESIZABLE).forEach((own, at) => (own.style.flex = place.sizes[at] ?? ""));
  all(SCROLLERS).forEach((own, at) => own.scrollTo(...(place.scrolls[at] ?? [0, 0])));
  focusAt(place.focus);
}

/** What had the focus may be gone with the view before. The keyboard then goes on in this one. */
function keepFocus() {
  if (document.activeElement !== document.body) return;
  ($("main .box.chosen") ?? $("main .scrolls[tabindex]"))?.focus({ preventScroll: true });
}
