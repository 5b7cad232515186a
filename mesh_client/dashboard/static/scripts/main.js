// Loads what the view asks for and shows it: at the start, after each change, and as time passes.

import { showEvents } from "dashboard/events.js";
import { showFindings } from "dashboard/findings.js";
import { showJob, showJobs, showTheme } from "dashboard/header.js";
import { showMeshes } from "dashboard/meshes.js";
import { showConnection, showNotice } from "dashboard/notices.js";
import { outputFilter, showFilters, showOutput } from "dashboard/output.js";
import { showOwners } from "dashboard/owners.js";
import { showPanel, showRank } from "dashboard/rank.js";
import { NoData, source } from "dashboard/source.js";
import { chosenSpan, showTimeline } from "dashboard/timeline.js";
import { change, onChange, view } from "dashboard/view.js";

const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 10_000;
const LISTING_MS = 15_000; // To list the jobs, the server opens the file of each.
const RANK_LINES = 100;

let overview = null;
let listing = { expires: 0 };

async function loadOverview() {
  if (!overview || performance.now() > listing.expires) {
    listing = { ...(await source.jobs()), expires: performance.now() + LISTING_MS };
  }
  if (!view.job && listing.chosen) change({ job: listing.chosen }, { remember: false });
  showJobs(listing.jobs, view.job);
  if (!view.job) {
    return showNoJob("No jobs yet", "Run a script that uses actormesh. Its job will appear here.");
  }
  const job = view.job;
  try {
    const loaded = await source.overview(job);
    if (job === view.job) overview = { ...loaded, asked: job };
  } catch (error) {
    if (error.status !== 404) throw error;
    if (job === view.job) showNoJob("This job cannot be shown", error.message);
  }
}

function showNoJob(title, text) {
  overview = null;
  showJob(null);
  showNotice(title, text);
}

/** Shows the overview that has been loaded, and then loads the parts that depend on the view. */
async function show() {
  showTheme();
  if (overview?.asked !== view.job) return;
  showNotice();
  showJob(overview.job);
  showFindings(overview.findings);
  const hasPanel = showPanel(overview); // First, since it takes room from the grids.
  showMeshes(overview);
  showFilters(overview.meshes);
  showEvents(overview.events);
  showOwners(overview.owners);

  const { job, mesh, rank } = view;
  const { events } = overview;
  const filter = outputFilter();
  const asked = location.hash;
  const ifCurrent = (showPart) => (data) => asked === location.hash && showPart(data);
  await Promise.all([
    source
      .timeline(job, chosenSpan())
      .then(ifCurrent((timeline) => showTimeline(timeline, events))),
    source.output(job, filter).then(ifCurrent((output) => showOutput(output, filter))),
    hasPanel &&
      Promise.all([
        source.rank(job, mesh, rank),
        source.output(job, { search: "", mesh, ranks: rank, limit: RANK_LINES }),
      ]).then(ifCurrent((parts) => showRank(...parts))),
  ]);
}

async function update({ reload }) {
  try {
    if (reload) await loadOverview();
    await show();
    if (reload) showConnection();
  } catch (error) {
    if (!(error instanceof NoData)) throw error;
    showConnection(error);
  }
}

async function poll() {
  const began = performance.now();
  try {
    if (!document.hidden || !overview) await update({ reload: true });
  } finally {
    // A large job is slow to read, and the server must not be kept busy with it.
    const pause = Math.min(2 * (performance.now() - began), LONGEST_PAUSE_MS);
    if (source.updates) setTimeout(poll, Math.max(pause, SHORTEST_PAUSE_MS));
  }
}

showTheme();
onChange(() => update({ reload: overview !== null && overview.asked !== view.job }));
matchMedia("(prefers-color-scheme: dark)").onchange = () => update({ reload: false });
poll();
