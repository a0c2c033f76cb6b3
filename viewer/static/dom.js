// Build the page. Strings become text nodes, never markup, so a slide's name stays text.

export const byId = (id) => document.getElementById(id);
export const whole = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(0)}%`;

export function element(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  Object.assign(node.style, style);
  node.append(...children);
  return node;
}

export function paragraphs(parent, texts) {
  parent.replaceChildren(...texts.map((text) => element("p", {}, text)));
}

/** One line of text, which is cut off where it is too long. */
export function line(text, className = "") {
  return element("div", { className: `line ${className}` }, text);
}

/** Set an element's text, and show all of it on hovering, since it may be cut off. */
export function setText(id, text) {
  Object.assign(byId(id), { textContent: text, title: text });
}
