// What the user has chosen to see. It lives in the URL's fragment, so a link or a reload keeps it.

const DEFAULTS = {
  job: "", // Empty for the job that the command chose.
  color: "state",
  mesh: "", // With `rank`, the rank whose panel is open.
  rank: "",
  span: "all",
  endpoint: "", // The only one that the timeline shows.
  search: "", // These three filter the output.
  from: "",
  ranks: "",
  theme: "", // Empty to follow the system.
};

const listeners = [];

export const view = read();

/** Changes the view. Unless `remember` is false, the browser's Back button undoes the change. */
export function change(changes, { remember = true } = {}) {
  const entries = Object.entries({ ...view, ...changes });
  const fragment = new URLSearchParams(entries.filter(([key, value]) => value !== DEFAULTS[key]));
  if (`#${fragment}` === (location.hash || "#")) return;
  history[remember ? "pushState" : "replaceState"](null, "", `#${fragment}`);
  onNavigation();
}

/** Shows another job, without the choices that only made sense in this one. */
export function changeJob(job) {
  change({ ...DEFAULTS, theme: view.theme, job });
}

export function openRank(mesh, rank) {
  change({ mesh: String(mesh), rank: String(rank) });
}

export function onChange(listener) {
  listeners.push(listener);
}

function read() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(
    Object.entries(DEFAULTS).map(([key, fallback]) => [key, fragment.get(key) ?? fallback]),
  );
}

function onNavigation() {
  Object.assign(view, read());
  for (const listener of listeners) listener();
}

addEventListener("popstate", onNavigation);
