// One mesh's ranks as cells, grouped by host. It takes one Tab stop; arrow keys move within it.

import { el } from "dashboard/dom.js";

const MOST_LARGE_CELLS = 32;
const MOST_MEDIUM_CELLS = 512;

export function cellSize({ ranks: { state } }) {
  if (state.length <= MOST_LARGE_CELLS) return "large";
  return state.length <= MOST_MEDIUM_CELLS ? "medium" : "small";
}

export class Grid {
  element = el("div.grid", { role: "group" });
  #cells = [];
  #looks = [];
  #layout;
  #selected = null;
  #tabStop;

  /** `describe(rank)` labels a cell, `onPoint(rank)` hears of hover and focus, `onOpen` of clicks. */
  constructor({ describe, onPoint, onOpen }) {
    const withRank = (handle) => (event) => {
      const cell = event.target.closest(".cell");
      if (cell) handle(Number(cell.value), event);
    };
    this.element.onclick = withRank(onOpen);
    this.element.onpointerover = withRank(onPoint);
    this.element.onpointerleave = () => onPoint(null);
    this.element.onkeydown = withRank((rank, event) => this.#onKey(rank, event));
    this.element.addEventListener("focusout", () => onPoint(null));
    this.element.addEventListener(
      "focusin",
      withRank((rank, event) => {
        event.target.ariaLabel = describe(rank);
        this.#moveTabStop(rank);
        onPoint(rank);
      }),
    );
  }

  /** Updates only the cells whose look has changed. `flagged` are the ranks that findings name. */
  show(mesh, scale, flagged, selected) {
    this.#layOut(mesh);
    const hasValues = this.element.dataset.size === "large";
    this.#cells.forEach((cell, rank) => {
      const state = mesh.ranks.state[rank];
      const look = {
        state,
        level: scale?.level(rank) ?? "",
        restarted: mesh.ranks.restarts[rank] > 0,
        flagged: flagged.has(rank),
        selected: rank === selected,
        value: hasValues ? (scale?.format(scale.values[rank]) ?? state) : "",
      };
      const summary = Object.values(look).join();
      if (this.#looks[rank] === summary) return;
      this.#looks[rank] = summary;
      Object.assign(cell.dataset, look);
    });
    if (selected !== this.#selected && this.#cells[selected]) this.#reveal(selected);
    this.#selected = selected;
  }

  /** Scrolls the grid, but not the page, until a rank's cell is in it. */
  #reveal(rank) {
    const top = this.#cells[rank].offsetTop;
    const { scrollTop, clientHeight } = this.element;
    if (top < scrollTop || top > scrollTop + clientHeight)
      this.element.scrollTop = top - clientHeight / 2;
    this.#moveTabStop(rank);
  }

  #layOut({ name, hosts, ranks }) {
    const layout = JSON.stringify([hosts, ranks.host]);
    if (layout === this.#layout) return;
    const size = cellSize({ ranks });
    const groups = [];
    this.#cells = ranks.host.map((host, rank) => {
      if (host !== ranks.host[rank - 1]) groups.push(el("div.host"));
      if (size === "large" && hosts.length > 1) groups.at(-1).dataset.name = hosts[host];
      const cell = el("button.cell", { value: rank, tabIndex: -1 }, size !== "small" && rank);
      return groups.at(-1).appendChild(cell);
    });
    this.#layout = layout;
    this.#looks = [];
    this.element.dataset.size = size;
    this.element.ariaLabel = `Ranks of ${name}`;
    this.#moveTabStop(0);
    this.element.replaceChildren(...groups);
  }

  #moveTabStop(rank) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    this.#tabStop = this.#cells[rank];
    this.#tabStop.tabIndex = 0;
  }

  #onKey(rank, event) {
    const target = {
      ArrowLeft: () => rank - 1,
      ArrowRight: () => rank + 1,
      ArrowUp: () => this.#nextInColumn(rank, -1),
      ArrowDown: () => this.#nextInColumn(rank, 1),
      Home: () => 0,
      End: () => this.#cells.length - 1,
    }[event.key];
    if (!target || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#cells[target()]?.focus();
  }

  /** Returns the nearest rank in the row above or below. Rows wrap, so only positions can tell. */
  #nextInColumn(rank, step) {
    const { offsetLeft, offsetTop } = this.#cells[rank];
    const distance = (other) => Math.abs(this.#cells[other].offsetLeft - offsetLeft);
    let next = rank;
    while (this.#cells[next]?.offsetTop === offsetTop) next += step;
    const row = this.#cells[next]?.offsetTop;
    const isInRow = (other) => other in this.#cells && this.#cells[other].offsetTop === row;
    while (isInRow(next + step) && distance(next + step) < distance(next)) next += step;
    return next;
  }
}
