// A card for each proc mesh: its name, its grid of ranks and a legend.

import { CHOICES, MEASURES, scaleOf } from "dashboard/colorings.js";
import { byId, el, fill, showChoices } from "dashboard/dom.js";
import * as format from "dashboard/format.js";
import { Grid } from "dashboard/grid.js";
import { legend } from "dashboard/legend.js";
import { change, openRank, view } from "dashboard/view.js";

const container = byId("meshes");
let cards = new Map();

export function showMeshes({ job, meshes, more_meshes, findings }) {
  showChoices(byId("colorings"), CHOICES, view.color, (color) => change({ color }));
  const keys = meshes.map((mesh) => `${job.id}/${mesh.id}`);
  cards = new Map(keys.map((key) => [key, cards.get(key) ?? new MeshCard()]));
  for (const element of [...container.children]) {
    if (![...cards.values()].some((card) => card.element === element)) element.remove();
  }
  [...cards.values()].forEach((card, index) => {
    const present = container.children[index] ?? null;
    if (present !== card.element) container.insertBefore(card.element, present);
    card.show(meshes[index], findings);
  });
  const note = more_meshes
    ? `${format.count(more_meshes)} more are left out.`
    : "This job has started no procs.";
  fill(byId("meshes-note"), note);
  byId("meshes-note").hidden = meshes.length > 0 && !more_meshes;
}

class MeshCard {
  #mesh;
  #title = el("div.title");
  #legend = el("div.legend");
  #readout = el("div.readout", { ariaHidden: true });
  #finder = el("input", {
    type: "number",
    min: 0,
    required: true,
    placeholder: "Go to rank",
    ariaLabel: "Go to rank",
    onkeydown: ({ key, target }) => {
      if (key === "Enter" && target.reportValidity()) openRank(this.#mesh.id, target.valueAsNumber);
    },
  });
  #grid = new Grid({
    describe: (rank) => this.#describe(rank),
    onPoint: (rank) => fill(this.#readout, rank !== null && this.#describe(rank)),
    onOpen: (rank) => openRank(this.#mesh.id, rank),
  });
  element = el(
    "article.card.mesh",
    {},
    el("div.bar", {}, this.#title, this.#finder),
    this.#grid.element,
    el("div.foot", {}, this.#legend, this.#readout),
  );

  show(mesh, findings) {
    this.#mesh = mesh;
    const scale = scaleOf(mesh, view.color);
    const flagged = new Set(findings.flatMap((each) => (each.mesh === mesh.id ? each.ranks : [])));
    const selected = view.mesh === String(mesh.id) ? Number(view.rank) : null;
    this.#grid.show(mesh, scale, flagged, selected);
    this.#finder.max = mesh.ranks.state.length - 1;
    fill(this.#title, [
      el("h3", {}, mesh.name),
      el("span.note", {}, [format.shape(mesh), mesh.actors.join(", ")].filter(Boolean).join(" · ")),
    ]);
    fill(this.#legend, legend(mesh, scale));
  }

  #describe(rank) {
    const { ranks, hosts } = this.#mesh;
    const measured = Object.entries(MEASURES)
      .filter(([key]) => ranks[key][rank] !== null)
      .map(([key, measure]) => `${measure.label} ${measure.format(ranks[key][rank])}`);
    const parts = [`Rank ${rank}`, ranks.state[rank], ...measured, hosts[ranks.host[rank]]];
    return parts.filter(Boolean).join(" · ");
  }
}
