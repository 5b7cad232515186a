// The ways to color a grid. Each is a column of `mesh.ranks`.

import * as format from "dashboard/format.js";

export const LEVELS = 8;

// A scale ends here at the latest, so that one extreme rank does not hide the other slow ones.
const MOST_MEDIANS = 4;

/** The columns that hold numbers. A scale starts at zero, and reaches `least` or more. */
export const MEASURES = {
  cpu: { label: "CPU", format: format.percent, least: 100 },
  memory: { label: "Memory", format: format.bytes, least: 0 },
  gpu: { label: "GPU", format: format.percent, least: 100 },
  step: { label: "Step time", format: format.duration, least: 0 },
};

export const CHOICES = [
  ["state", "State"],
  ...Object.entries(MEASURES).map(([key, measure]) => [key, measure.label]),
];

/** Returns how to color a mesh by a measure, or null to color it by state. */
export function scaleOf(mesh, key) {
  if (!Object.hasOwn(MEASURES, key)) return null;
  const values = mesh.ranks[key];
  const measured = [...values.keys()].filter((rank) => values[rank] !== null);
  const highestFirst = measured.sort((a, b) => values[b] - values[a]);
  const highest = values[highestFirst[0]] ?? 0;
  const median = values[highestFirst[highestFirst.length >> 1]];
  const top = Math.max(Math.min(highest, MOST_MEDIANS * median || highest), MEASURES[key].least);
  const level = (rank) =>
    values[rank] === null
      ? "none"
      : Math.min(LEVELS - 1, Math.floor((LEVELS * values[rank]) / top) || 0);
  return { ...MEASURES[key], key, values, highestFirst, top, isCut: highest > top, level };
}
