// What a grid's colors mean, with links to the ranks that stand out among thousands.

import { LEVELS } from "dashboard/colorings.js";
import { el } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { cellSize } from "dashboard/grid.js";
import { openRank } from "dashboard/view.js";

const RANKS_LINKED = 3;
const ORDINARY_STATES = ["running", "idle", "starting", "stopping", "stopped"];

export function legend(mesh, scale) {
  const button = (rank) =>
    el("button.link", { onclick: () => openRank(mesh.id, rank) }, `rank ${rank}`);
  const link = cellSize(mesh) === "large" ? null : button; // Large cells speak for themselves.
  return scale ? scaleLegend(mesh, scale, link) : stateLegend(mesh.ranks, link);
}

function stateLegend({ state, restarts }, link) {
  const entry = (word, ranks) => {
    const links = link && !ORDINARY_STATES.includes(word) && ranks.slice(0, RANKS_LINKED).map(link);
    return el(
      "span.key",
      {},
      swatch({ state: word }),
      `${format.count(ranks.length)} ${word}`,
      links,
    );
  };
  const byState = Map.groupBy(state.keys(), (rank) => state[rank]);
  const restarted = [...restarts.keys()].filter((rank) => restarts[rank]);
  if (restarted.length) byState.set("restarted", restarted);
  return [...byState].map(([word, ranks]) => entry(word, ranks));
}

function scaleLegend(mesh, scale, link) {
  const [highest, lowest] = [scale.highestFirst[0], scale.highestFirst.at(-1)];
  if (highest === undefined) return `${scale.label} has not been measured on this mesh.`;
  const ramp = Array.from({ length: LEVELS }, (_, level) => swatch({ level }));
  const extreme = (word, rank) =>
    el("span.key", {}, `${word} ${scale.format(scale.values[rank])}`, link(rank));
  const top = `${scale.format(scale.top)}${scale.isCut ? " or more" : ""}`;
  return [
    scale.key === "step" && el("code", {}, mesh.step),
    el("span.key", {}, "0", el("span.ramp", {}, ramp), top),
    link && [extreme("highest", highest), extreme("lowest", lowest)],
  ];
}

function swatch(look) {
  const element = el("span.swatch");
  Object.assign(element.dataset, look);
  return element;
}
