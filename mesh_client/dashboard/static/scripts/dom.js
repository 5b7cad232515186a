// Builds elements. Strings only ever become text nodes, so a job's text cannot become markup.

const COLOR_CODES = /\x1b\[[\d;]*m/g;
const CONTROLS = /[\x00-\x08\x0b-\x1f]/g;
const CONTROL_PICTURES = 0x2400;

export const byId = (id) => document.getElementById(id);

/** Returns text without a terminal's color codes, and with other control characters visible. */
export function printable(text) {
  const picture = (control) => String.fromCharCode(CONTROL_PICTURES + control.charCodeAt(0));
  return text.replace(COLOR_CODES, "").replace(CONTROLS, picture);
}

/** Returns a new element, such as `el("p.note", { title }, "text", child)`. */
export function el(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...nodes(children));
  return element;
}

/**
 * Makes an element's children look like these. Nodes that are there already are changed in place,
 * so an update disturbs neither the focus, nor selected text, nor a click that is under way.
 */
export function fill(parent, ...children) {
  patchChildren(parent, nodes(children));
}

/** Fills an element with buttons, one for each `[value, label]`, of which one is pressed. */
export function showChoices(parent, choices, chosen, choose) {
  const button = ([value, label]) =>
    el("button", { ariaPressed: value === chosen, onclick: () => choose(value) }, label);
  fill(parent, choices.map(button));
}

/** Fills a `select` with options, one for each `[value, label]`. */
export function showOptions(select, options, chosen) {
  fill(
    select,
    options.map(([value, label]) => el("option", { value }, label)),
  );
  if (select.value !== chosen) select.value = chosen;
}

/** Returns a state's name in that state's color. */
export function badge(state) {
  const element = el("span.badge", {}, state);
  element.dataset.state = state;
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(printable(String(child)))));
}

function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  for (const extra of present.slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) =>
    present[index] ? patch(present[index], node) : parent.append(node),
  );
}

function patch(node, wanted) {
  if (node.nodeName !== wanted.nodeName) {
    node.replaceWith(wanted);
  } else if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
  } else {
    for (const name of node.getAttributeNames())
      node.toggleAttribute(name, wanted.hasAttribute(name));
    for (const { name, value } of wanted.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    node.onclick = wanted.onclick;
    patchChildren(node, [...wanted.childNodes]);
  }
}
