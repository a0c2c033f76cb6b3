// Build the page. Strings become text nodes, never markup, so a slide's name stays text.

export const byId = (id) => document.getElementById(id);
export const whole = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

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
