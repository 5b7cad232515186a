// What the procs wrote, and the fields that filter it.

import { byId, el, fill, printable, showOptions } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { change, view } from "dashboard/view.js";

const LINES_SHOWN = 500;

const [search, mesh, ranks] = ["search", "output-mesh", "output-ranks"].map(byId);

/** Returns the view's ranks as "0,4-7", or null if they make no sense. */
function typedRanks() {
  const text = view.ranks
    .replace(/\s*([,-])\s*/g, "$1")
    .trim()
    .replace(/[,-]$/, "");
  const isSpan = (span) => {
    const [, first, last = first] = span.match(/^(\d{1,6})(?:-(\d{1,6}))?$/) ?? [];
    return Number(first) <= Number(last);
  };
  return !text || text.split(",").every(isSpan) ? text : null;
}

/** Returns the filter that the view asks for, without its parts that make no sense. */
export function outputFilter() {
  const mesh = /^\d+$/.test(view.from) ? view.from : "";
  return { search: view.search, mesh, ranks: typedRanks() ?? "", limit: LINES_SHOWN };
}

export function showFilters(meshes) {
  showOptions(
    mesh,
    [["", "All meshes"], ...meshes.map(({ id, name }) => [String(id), name])],
    view.from,
  );
  if (search.value !== view.search) search.value = view.search;
  if (ranks.value !== view.ranks) ranks.value = view.ranks;
  ranks.ariaInvalid = typedRanks() === null;
}

export function showOutput(output, filter) {
  const isFiltered = filter.search || filter.mesh || filter.ranks;
  const empty = isFiltered ? "No line matches." : "No proc has written anything.";
  const tag = (line) => el("span.tag", {}, `${line.name} ${line.rank}`);
  showLines(byId("output"), output, {
    subject: view.job + JSON.stringify(filter),
    empty,
    tag,
    search: filter.search,
  });
}

/** Fills a box with lines. It stands still while the user scrolls back or selects, in one `subject`. */
export function showLines(box, { lines, more }, { subject, empty, tag, search = "" }) {
  const isAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  // A box also leaves its end when it narrows and its lines wrap, as when a rank's panel opens.
  const isScrolledBack = !isAtEnd && box.scrollTop < Number(box.dataset.scrolledTo);
  const isSelected = !getSelection().isCollapsed && box.contains(getSelection().anchorNode);
  if ((isSelected || isScrolledBack) && box.dataset.subject === subject) return;
  box.dataset.subject = subject;
  const row = (line) =>
    el(
      `div.line.${line.stream}`,
      {},
      el("time", {}, format.clock(line.time)),
      tag?.(line),
      el("span.text", {}, highlighted(printable(line.text), search)),
    );
  fill(box, [
    more && el("p.note", {}, "Earlier lines are left out."),
    lines.length ? lines.map(row) : el("p.empty", {}, empty),
  ]);
  box.scrollTop = box.scrollHeight;
  box.dataset.scrolledTo = box.scrollTop;
}

function highlighted(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[^\w\s]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, index) => (index % 2 ? el("mark", {}, part) : part));
}

search.oninput = () => change({ search: search.value }, { remember: false });
ranks.oninput = () => change({ ranks: ranks.value }, { remember: false });
mesh.onchange = () => change({ from: mesh.value });

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});
