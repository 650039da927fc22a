// The page's data, and its numbers as text.

const data = JSON.parse($("#data").textContent);
const profile = JSON.parse($("#profile").textContent);

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).text();
}

const count = (n) => n.toLocaleString("en");
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const duration = (s) =>
  s >= 0.9995 ? `${s.toFixed(2)} s` : s >= 0.0009995 ? `${+(s * 1e3).toPrecision(3)} ms` : `${+(s * 1e6).toPrecision(3)} µs`;
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes * 1.0005, 1)) / 3));
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
const HUES = [218, 145, 275, 38, 186, 318, 85, 245, 22, 165]; // no red, which would read as an error
const hue = (name) => `--hue: ${HUES.at(data.kernels.findIndex((k) => k.name === name) % HUES.length)}`;
const lineOf = (place) => place.match(/([^/\s]+:\d+)(:\d+)?$/)?.[1];
const shortOp = (name) => name.replace(/^aten\.|\.default$/g, "");
/** `silu`, of `aten.silu.default`. */
const bareOp = (name) => name.split(".")[1] ?? name;

/** A box and a step of the profile are the same if they agree in this. */
const stepKey = ({ kernel, name, nodes }) => JSON.stringify([kernel ?? name, nodes]);
const steps = new Map(profile?.steps.map((step) => [stepKey(step), step]));
data.graph.forEach((box, at) => Object.assign(box, { at, timing: steps.get(stepKey(box)) }));
const callsOf = Map.groupBy(data.graph, (box) => box.kernel);
for (const kernel of data.kernels) {
  kernel.calls = callsOf.get(kernel.name);
  kernel.timing = profile?.rows.find((row) => row.kernel === kernel.name);
}
const kernelNamed = (name) => data.kernels.find((kernel) => kernel.label === name || kernel.name === name);
