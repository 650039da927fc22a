// The graph runs down the page in rows. An edge that skips rows takes a lane on the left.

const [CHARACTER, CHIP, ROW_GAP, BOX_GAP, LANE, WRAP, MOST_CHIPS, MOST_IN_ROW] = [7, 21, 30, 16, 9, 330, 24, 4];

function measure(box) {
  const types = (box.kind === "output" ? box.inputs : box.results).map((value) => value.type);
  box.note = types.length > 1 ? `${types[0]} +${types.length - 1}` : (types[0] ?? "");
  if (box.timing) box.note += ` · ${duration(box.timing.seconds)}`;
  box.label = box.kind === "native" ? bareOp(box.name) : box.name;
  box.width = Math.max(box.label.length * CHARACTER, box.note.length * 6.1) + 20;
  box.height = 38;
  if (box.kind !== "kernel") return;
  // Where there is no room for all, each op comes once, so that the views do not crowd out the rest.
  const ops = box.ops.map(bareOp);
  const labels = ops.length > MOST_CHIPS ? [...new Set(ops)].slice(0, MOST_CHIPS) : ops;
  if (ops.length > labels.length) labels.push(`+${ops.length - labels.length}`);
  let [x, y] = [8, 22];
  box.chips = labels.map((label) => {
    const width = label.length * CHARACTER + 10;
    if (x + width > WRAP) [x, y] = [8, y + CHIP];
    const chip = { label, x, y, width };
    x += width + 4;
    box.width = Math.max(box.width, x + 4);
    return chip;
  });
  box.height = y + CHIP + 18;
}

function arrange(boxes) {
  const rows = [];
  boxes.forEach((box) => (box.to = []));
  for (const box of boxes) {
    measure(box);
    box.feeders = [...box.from, ...box.after].map((at) => boxes[at]);
    box.feeders.forEach((feeder) => feeder.to.push(box));
    box.row = box.feeders.reduce((row, feeder) => Math.max(row, feeder.row + 1), 0);
    // What only weights feed stays where it runs, and does not crowd the first row.
    if (!box.feeders.length && box.kind !== "input") box.row = Math.max(rows.length - 1, 0);
    while (rows[box.row]?.length >= MOST_IN_ROW) box.row++;
    (rows[box.row] ??= []).push(box);
  }
  let [top, half] = [20, 0];
  for (const row of rows) {
    const pull = (box) => box.feeders.reduce((sum, f) => sum + f.x + f.width / 2, 0) / (box.feeders.length || 1);
    row.sort((a, b) => pull(a) - pull(b));
    const width = row.reduce((sum, box) => sum + box.width + BOX_GAP, -BOX_GAP);
    const height = Math.max(...row.map((box) => box.height));
    let x = -width / 2;
    for (const box of row) {
      Object.assign(box, { x, y: top, bottom: top + height });
      x += box.width + BOX_GAP;
    }
    [top, half] = [top + height + ROW_GAP, Math.max(half, width / 2)];
  }
  return { rows, half, height: top };
}

/** Gives each box whose value skips rows the nearest lane that is clear of the boxes on its way. */
function route(rows) {
  const taken = rows.map((row) => row[0].x);
  const reach = (box) => box.to.reduce((last, user) => Math.max(last, user.row), 0);
  const long = rows.flat().filter((box) => reach(box) > box.row + 1);
  for (const box of long.sort((a, b) => reach(a) - a.row - (reach(b) - b.row))) {
    const passed = taken.slice(box.row + 1, reach(box));
    box.lane = passed.reduce((a, b) => Math.min(a, b)) - LANE * 1.5;
    taken.fill(box.lane, box.row + 1, reach(box));
  }
  return taken.reduce((a, b) => Math.min(a, b));
}

function edge(from, to) {
  const feeders = to.feeders.toSorted((a, b) => entry(a, to) - entry(b, to));
  const end = to.x + (to.width * (feeders.indexOf(from) + 1)) / (feeders.length + 1);
  const curve = (x1, y1, x2, y2) => `V${y1}C${x1} ${(y1 + y2) / 2} ${x2} ${(y1 + y2) / 2} ${x2} ${y2}`;
  const direct = to.row === from.row + 1;
  const start = from.x + (direct ? from.width / 2 : Math.min(from.width / 2, 24));
  const way = direct
    ? curve(start, from.bottom, end, to.y)
    : curve(start, from.bottom, from.lane, from.bottom + ROW_GAP) + curve(from.lane, to.y - ROW_GAP, end, to.y);
  const orders = to.after.includes(from.at);
  return svg("path", { class: orders ? "order" : null, d: `M${start} ${from.y + from.height}${way}m-3 -5l3 5l3 -5` });
}
const entry = (from, to) => (to.row === from.row + 1 ? from.x + from.width / 2 : -1e6 - from.lane);
