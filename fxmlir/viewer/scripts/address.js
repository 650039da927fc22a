// The address holds all that a link should bring back: `#kernel/add_mul_a53b?tab=PTX&q=load`.
// Every change of the page goes through it, so Back and a shared link need no code of their own.

function address() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { path, params: Object.fromEntries(new URLSearchParams(query)) };
}

function href(path, params = {}) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return `#${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

/** Each entry of the history has an id, by which its scroll positions are remembered. */
function go(hash, { replace = false } = {}) {
  if (replace) history.replaceState(history.state, "", hash);
  else history[hash === location.hash ? "replaceState" : "pushState"]({ id: Math.random() }, "", hash);
  dispatchEvent(new Event("addresschange"));
}

/** Stays in the view. A parameter that is null goes. */
function change(params, how = { replace: true }) {
  const now = address();
  go(href(now.path, { ...now.params, ...params }), how);
}

/** An address names something that this page does not have. */
class BadAddress extends Error {}
function must(found, what) {
  if (found == null) throw new BadAddress(`This page has no ${what}.`);
  return found;
}
const item = (list, position) => (/^\d+$/.test(position) ? list[position] : undefined);
