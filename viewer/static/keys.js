// The keyboard, and the sheet that lists it.

import { byId, element } from "./dom.js";

/** `bindings` is a list of [{key: action, ...}, how the sheet writes the keys, what they do]. */
export function bindKeys(bindings) {
  const sheet = byId("keys");
  const all = [...bindings, [{ "?": () => sheet.showModal() }, "?", "This list"]];
  const actions = new Map(all.flatMap(([keys]) => Object.entries(keys)));
  const rows = all.flatMap(([, keys, meaning]) => [element("dt", {}, keys), element("dd", {}, meaning)]);
  sheet.querySelector("dl").append(...rows);
  sheet.querySelector("button").addEventListener("click", () => sheet.close());
  byId("show-keys").addEventListener("click", () => sheet.showModal());

  addEventListener("keydown", (event) => {
    if (sheet.open || event.ctrlKey || event.metaKey || event.altKey || isTheirs(event)) return;
    if (actions.has(event.key)) {
      event.preventDefault();
      actions.get(event.key)();
    }
  });
}

/** Whether the control that has the focus needs this key itself. */
function isTheirs({ target, key }) {
  if (target.matches("input[type=search]")) return true;
  if (target.matches("input, select")) return key.length > 1;
  return key === "Enter" && target.matches("a, button");
}
