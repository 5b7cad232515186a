// The tree of owners, with the script at its root. A failure climbs it until one handles it.

import { badge, byId, el, fill } from "dashboard/dom.js";
import * as format from "dashboard/format.js";

export function showOwners(meshes) {
  const owned = Map.groupBy(meshes, (mesh) => mesh.owner);
  const branch = (owner) =>
    owned.has(owner) &&
    el(
      "ul",
      {},
      owned.get(owner).map((mesh) => el("li", {}, label(mesh), branch(mesh.id))),
    );
  fill(byId("owners"), el("strong", {}, "The script"), branch(null));
}

function label({ name, size, procs, ended }) {
  const members =
    procs === null ? format.counted(size, "proc") : `${format.counted(size, "actor")} on ${procs}`;
  return el(
    "div.owned",
    {},
    el("strong", {}, name),
    el("span.note", {}, members),
    ended && badge("ended"),
  );
}
