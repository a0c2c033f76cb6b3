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
    const key = nameOf(event);
    if (sheet.open || isTheirs(event) || !actions.has(key)) return;
    event.preventDefault();
    byId("map").focus(); // or the next arrow would go to a menu that still has the focus
    actions.get(key)();
  });
  returnFocusAfterTheMouse();
}

/** Such as "j", "ArrowUp" or "Ctrl+z". Shift and Caps Lock do not change a letter, and a Mac's Command is Ctrl. */
function nameOf({ key = "", altKey, ctrlKey, metaKey, shiftKey }) {
  const name = key.length === 1 ? key.toLowerCase() : key;
  if (altKey) return `Alt+${name}`;
  return ctrlKey || metaKey ? `Ctrl+${shiftKey ? "Shift+" : ""}${name}` : name;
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
