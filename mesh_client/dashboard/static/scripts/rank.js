// The panel about one rank: its actors, running calls, stacks, resources and output.

import { Chart } from "dashboard/chart.js";
import { badge, byId, el, fill } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { showLines } from "dashboard/output.js";
import { source } from "dashboard/source.js";
import { resetStacks, showSampledStacks } from "dashboard/stacks.js";
import { change, view } from "dashboard/view.js";

const PERCENT = {
  format: format.percent,
  steps: [1, 5, 10, 25, 50, 100, 200, 400, 1000, 5000, 25000],
};
const BYTES = { format: format.bytes, steps: Array.from({ length: 24 }, (_, n) => 2 ** (20 + n)) };
const USAGE = [
  ["cpu", "CPU", PERCENT],
  ["memory", "Memory", BYTES],
  ["gpu", "GPU", PERCENT],
  ["gpu_memory", "GPU memory", BYTES],
];

const panel = byId("rank");
const charts = USAGE.map(([key, title, unit]) => {
  const figure = byId("usage").appendChild(el("figure"));
  return { key, figure, chart: new Chart(figure, { title, height: 100, ...unit }) };
});
let opener = null;

/** Opens the panel for the view's rank and returns true, or closes it if there is no such rank. */
export function showPanel({ job, meshes }) {
  const mesh = meshes.find((each) => String(each.id) === view.mesh);
  const isOpen = /^(0|[1-9]\d*)$/.test(view.rank) && Number(view.rank) < mesh?.ranks.state.length;
  const subject = isOpen ? `${view.job}/${view.mesh}/${view.rank}` : "";
  byId("take-stacks").hidden = !source.updates || job.state !== "running";
  if (subject === (panel.dataset.subject ?? "")) return isOpen;
  panel.dataset.subject = subject;
  panel.hidden = !isOpen;
  if (isOpen) {
    fill(byId("rank-title"), `Rank ${view.rank}`, el("span.note", {}, ` of ${mesh.name}`));
    resetStacks();
    panel.ariaBusy = true;
    opener = document.activeElement;
    panel.focus({ preventScroll: true });
  } else {
    opener?.focus();
  }
  return isOpen;
}

export function showRank({ usage, stacks, ...rank }, output) {
  panel.ariaBusy = false;
  fill(byId("rank-details"), [
    el("p.facts", {}, badge(rank.state), el("span.note", {}, rank.place)),
    rank.failures.map(({ time, text }) =>
      el("p.call", {}, time > 0 && `${format.clock(time)} `, el("span.bad", {}, text)),
    ),
    el("h3", {}, "Actors and running calls"),
    rank.actors.length ? rank.actors.map(actor) : el("p.note", {}, "It has no actors."),
  ]);
  showSampledStacks(stacks);
  for (const { key, figure, chart } of charts) {
    figure.hidden = !usage[key];
    if (figure.hidden) continue;
    const range = [usage.time[0], Math.max(usage.time.at(-1), usage.time[0] + 1)];
    chart.show(usage.time, [{ values: usage[key], color: "series-0" }], range, []);
  }
  showLines(byId("rank-output"), output, {
    subject: panel.dataset.subject,
    empty: "It has written nothing.",
  });
}

function actor({ name, state, failure, queued, running }) {
  return el(
    "div.actor",
    {},
    el(
      "p.facts",
      {},
      el("strong", {}, name),
      badge(state),
      queued > 0 && el("span.note", {}, `${format.count(queued)} queued`),
    ),
    failure && el("p.call.bad", {}, failure),
    running.map(({ endpoint, seconds }) =>
      el("p.call", {}, el("code", {}, `${endpoint}()`), ` for ${format.duration(seconds)}`),
    ),
  );
}

const close = () => change({ mesh: "", rank: "" });

byId("close-rank").onclick = close;
addEventListener("keydown", (event) => event.key === "Escape" && close());
