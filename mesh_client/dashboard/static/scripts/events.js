// The starts, failures, restarts and stops of meshes, newest first.

import { badge, byId, el, fill } from "dashboard/dom.js";
import * as format from "dashboard/format.js";

export function showEvents(events) {
  const none = el("p.empty", {}, "Nothing has happened.");
  fill(byId("events"), events.length ? events.toReversed().map(row) : none);
}

function row({ time, kind, subject, report }) {
  return el(
    "div.event",
    {},
    el("time", { title: format.moment(time) }, format.clock(time)),
    badge(kind),
    el("span", {}, subject),
    report && el("pre", {}, report),
  );
}
