// What the page says when it has no job to show, or has lost its server.

import { byId, el, fill } from "dashboard/dom.js";
import * as format from "dashboard/format.js";

let lastContact = Date.now() / 1000;

/** Shows a message in place of the job. With no message, shows the job again. */
export function showNotice(title, text) {
  fill(byId("notice"), el("span.logo"), el("h2", {}, title), el("p", {}, text));
  byId("notice").hidden = !title;
  byId("job").hidden = Boolean(title);
}

/** Says why what is on the page is no longer up to date. With no error, takes that back. */
export function showConnection(error) {
  byId("disconnected").hidden = !error;
  if (!error) {
    lastContact = Date.now() / 1000;
    return;
  }
  const text = `${error.message} This page is from ${format.clock(lastContact)}, and keeps trying.`;
  fill(byId("disconnected"), el("strong", {}, "Disconnected. "), text);
}
