// Where the data comes from: the server, or an exported file's own contents.

import { byId } from "dashboard/dom.js";

const PATIENCE_MS = 30_000;

/** Why the server gave no data. `status` is that of its answer, if one came. */
export class NoData extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function get(path, parameters = {}) {
  const token = new URLSearchParams(location.search).get("token");
  const url = `api/${path}?${new URLSearchParams({ ...parameters, token })}`;
  let response, text;
  try {
    response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    text = await response.text();
  } catch {
    throw new NoData("mesh dashboard does not answer.");
  }
  if (!response.ok) throw new NoData(text, response.status);
  return JSON.parse(text);
}

const server = {
  updates: true,
  jobs: () => get("jobs"),
  overview: (job) => get("overview", { job }),
  timeline: (job, span) => get("timeline", { job, span }),
  rank: (job, mesh, rank) => get("rank", { job, mesh, rank }),
  stacks: (job, mesh, rank) => get("stacks", { job, mesh, rank }),
  output: (job, filter) => get("output", { job, ...filter }),
};

function file(data) {
  return {
    updates: false,
    jobs: async () => ({ chosen: data.overview.job.id, jobs: [data.overview.job] }),
    overview: async () => data.overview,
    timeline: async (_, span) => data.timelines[span],
    rank: async (_, mesh, rank) => {
      const { stacks, ...details } = data.ranks[mesh][rank];
      return {
        ...details,
        stacks: stacks.map((each) => ({ ...each, frames: data.frames[each.frames] })),
      };
    },
    output: async (_, filter) => {
      const lines = data.output.lines.filter(lineFilter(filter));
      const more = data.output.more || lines.length > filter.limit;
      return { lines: lines.slice(-filter.limit), more };
    },
  };
}

function lineFilter({ search, mesh, ranks }) {
  const spans = ranks.split(",").map((span) => span.split("-").map(Number));
  const isListed = (rank) => spans.some(([first, last = first]) => first <= rank && rank <= last);
  return (line) =>
    (!mesh || String(line.mesh) === mesh) &&
    (!ranks || isListed(line.rank)) &&
    line.text.toLowerCase().includes(search.toLowerCase());
}

const exported = JSON.parse(byId("exported").textContent);

export const source = exported ? file(exported) : server;
