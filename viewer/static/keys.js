// The keyboard, and the sheet that lists it.

import { byId, element } from "./dom.js";

const TYPED_IN = "input[type=search], input[type=text]";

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
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key; // Shift and Caps Lock do not matter
    const isUndo = key === "z" && !event.shiftKey;
    const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && !isUndo);
    if (sheet.open || hasModifier || isTheirs(event) || !actions.has(key)) return;
    event.preventDefault();
    byId("map").focus(); // or the next arrow would go to a menu that still has the focus
    actions.get(key)();
  });
  returnFocusAfterTheMouse();
}

/** Whether the control that has the focus needs this key itself. */
function isTheirs({ target, key }) {
  if (target.matches(TYPED_IN)) return true;
  if (target.matches("input, select")) return key.length > 1;
  return key === "Enter" && target.matches("a, button, summary");
}

/** After a control was set with the mouse, the keys belong to the slide. One that was reached by Tab keeps them. */
function returnFocusAfterTheMouse() {
  let byKeyboard = false;
  addEventListener("keydown", () => (byKeyboard = true), true);
  addEventListener("pointerdown", () => (byKeyboard = false), true);
  const leave = (selector) => () => {
    if (!byKeyboard && !byId("keys").open && document.activeElement.matches(selector)) byId("map").focus();
  };
  addEventListener("change", leave("select, [type=range]"));
  addEventListener("click", leave("a, button, summary, [type=range], [type=checkbox]"));
}
