// What `mesh doctor` says is wrong, each with its evidence and the next step.

import { byId, el, fill } from "dashboard/dom.js";
import { openRank } from "dashboard/view.js";

const RANKS_LINKED = 3;
const WARNINGS = ["mailbox", "memory", "oversubscribed", "paused", "straggler"]; // Nothing has broken.

export function showFindings(findings) {
  const none = el(
    "p.card.healthy",
    {},
    el("strong", {}, "No findings."),
    " The doctor sees nothing wrong.",
  );
  fill(byId("findings"), findings.length ? findings.map(card) : none);
}

function card({ kind, summary, evidence, advice, mesh, ranks }) {
  const link = (rank) => el("button", { onclick: () => openRank(mesh, rank) }, `Open rank ${rank}`);
  const withCommands = advice
    .split(/`([^`]+)`/)
    .map((part, index) => (index % 2 ? el("code", {}, part) : part));
  return el(
    `article.card.finding${WARNINGS.includes(kind) ? ".warning" : ""}`,
    {},
    el("div.bar", {}, el("h3", {}, summary), ranks.slice(0, RANKS_LINKED).map(link)),
    evidence && el("pre", {}, evidence),
    el("p", {}, el("strong", {}, "Next: "), withCommands),
  );
}
