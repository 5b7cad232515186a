// The bar at the top: which job this is, how it is doing, and the theme.

import { byId, el, fill, printable, showOptions } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { change, changeJob, view } from "dashboard/view.js";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

export function showJobs(jobs, chosen) {
  const label = (job) => `${job.name} · ${format.moment(job.started)} · ${job.id}`;
  showOptions(
    byId("jobs"),
    jobs.map((job) => [job.id, label(job)]),
    chosen,
  );
  byId("jobs").hidden = jobs.length === 0;
}

/** Describes the job, or clears the description if there is none. */
export function showJob(job) {
  const state = byId("job-state");
  state.hidden = !job;
  document.title = printable(job ? `${job.name} · ${job.state} · actormesh` : "actormesh");
  state.dataset.state = job?.state;
  fill(state, job?.state);
  fill(
    byId("job-facts"),
    job && [
      el("span", {}, format.duration(Math.round(job.seconds))),
      el(
        "span",
        {},
        `${format.counted(job.procs, "proc")} on ${format.counted(job.hosts, "host")}`,
      ),
      job.simulated && el("span", {}, "simulated"),
    ],
  );
}

export function showTheme() {
  document.documentElement.dataset.theme = view.theme;
}

byId("jobs").onchange = (event) => changeJob(event.target.value);

byId("theme").onclick = () => {
  const opposite = systemIsDark.matches ? "light" : "dark";
  change({ theme: view.theme === opposite ? "" : opposite }, { remember: false });
};
