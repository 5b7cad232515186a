// Calls over time, and a table of endpoints that is also the charts' legend.

import { Chart } from "dashboard/chart.js";
import { byId, el, fill, showChoices } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { change, view } from "dashboard/view.js";

const COLORS = Array.from({ length: 6 }, (_, index) => `series-${index}`);
const SPANS = [
  ["all", "Whole job"],
  ["hour", "Last hour"],
  ["minutes", "Last 5 min"],
];
const COLUMNS = [
  ["Calls", "calls", format.count],
  ["Errors", "errors", format.count],
  ["Per second", "rate", format.rate],
  ["Mean", "mean", format.duration],
  ["Median", "median", format.roughDuration],
  ["p99", "p99", format.roughDuration],
  ["Total time", "seconds", format.duration],
];

const colors = new Map();
const rates = new Chart(byId("rate-chart"), {
  title: "Calls per second",
  height: 150,
  format: format.rate,
});
const latencies = new Chart(byId("latency-chart"), {
  title: "Mean latency",
  height: 150,
  format: format.duration,
});

/** The span in the view, or the whole job if the URL names none that exists. */
export const chosenSpan = () => (SPANS.find(([key]) => key === view.span) ?? SPANS[0])[0];

export function showTimeline({ range, times, endpoints }, events) {
  showChoices(byId("spans"), SPANS, chosenSpan(), (span) => change({ span }));
  const chosen = endpoints.filter((each) => each.name === view.endpoint);
  const drawn = chosen.length ? chosen : endpoints.slice(0, COLORS.length);
  assignColors(drawn.map((each) => each.name));
  const series = (column) =>
    drawn.map((each) => ({ values: each[column], color: colors.get(each.name) }));
  rates.show(times, series("rates"), range, events);
  latencies.show(times, series("latencies"), range, events);
  const none = el("p.empty", {}, "No call has ended in this span.");
  fill(byId("endpoints"), endpoints.length ? table(endpoints) : none);
}

/** Gives each name a color, which it keeps for as long as it is drawn. */
function assignColors(names) {
  for (const name of colors.keys()) if (!names.includes(name)) colors.delete(name);
  for (const name of names.filter((each) => !colors.has(each))) {
    colors.set(
      name,
      COLORS.find((color) => ![...colors.values()].includes(color)),
    );
  }
}

function table(endpoints) {
  const titles = ["Endpoint", ...COLUMNS.map(([title]) => title)];
  return el(
    "table",
    {},
    el(
      "thead",
      {},
      el(
        "tr",
        {},
        titles.map((title) => el("th", { scope: "col" }, title)),
      ),
    ),
    el(
      "tbody",
      {},
      endpoints.map((each) => row(each, colors.get(each.name))),
    ),
  );
}

function row(endpoint, color) {
  const isChosen = endpoint.name === view.endpoint;
  const stroke = el(`span.stroke.${color ?? "not-drawn"}`);
  const toggle = {
    title: isChosen ? "Chart the busiest endpoints" : "Chart only this endpoint",
    ariaPressed: isChosen,
    onclick: () => change({ endpoint: isChosen ? "" : endpoint.name }),
  };
  const cell = ([, key, write]) =>
    el(key === "errors" && endpoint.errors ? "td.bad" : "td", {}, write(endpoint[key]));
  return el(
    "tr",
    {},
    el("th", { scope: "row" }, el("button", toggle, stroke, endpoint.name)),
    COLUMNS.map(cell),
  );
}
