// A rank's stacks: the latest in the history, or those that the running job gives on request.

import { byId, el, fill } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { NoData, source } from "dashboard/source.js";
import { view } from "dashboard/view.js";

const button = byId("take-stacks");
let request = null; // Once there is one, its answer stays in place of the samples.

export function resetStacks() {
  request = null;
  fill(button, "Take it now");
}

export function showSampledStacks(stacks) {
  if (!request) show(stacks, "No sample has caught it in your code.");
}

function show(stacks, otherwise) {
  fill(byId("stacks"), stacks.length ? stacks.map(stack) : el("p.note", {}, otherwise));
}

function stack({ name, time, note = "sampled", frames }) {
  const frame = ({ file, line, function: name, code }) =>
    el(
      "li",
      {},
      el("strong", {}, name),
      el("span.note", { title: file }, ` ${file.split("/").at(-1)}:${line}`),
      code && el("code", {}, code),
    );
  const title = el("p.note", {}, `${name}, ${note} at ${format.clock(time)}`);
  return el("div.stack", {}, title, el("ol", {}, frames.map(frame)));
}

button.onclick = async () => {
  const mine = (request = source.stacks(view.job, view.mesh, view.rank));
  fill(button, "Taking…");
  let [stacks, otherwise] = [[], "The job has no stack of this rank."];
  try {
    stacks = await mine;
  } catch (error) {
    if (!(error instanceof NoData)) throw error;
    otherwise = `No stack could be taken: ${error.message}`;
  }
  if (request !== mine) return;
  fill(button, "Take it again");
  show(stacks, otherwise);
};
