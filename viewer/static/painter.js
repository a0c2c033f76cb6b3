// The overlay's card: it paints the overlay that the address names, and holds the menu, the opacity and the legend.

import { Latest } from "./api.js";
import { byId, element, paragraphs, setText } from "./dom.js";
import { listOverlays } from "./overlays.js";
import { amend, currentPlace } from "./place.js";

const FOLDED = "overlay card is folded";

const titleOf = ({ group, label }) => [group, label].filter(Boolean).join(" · ");
const isTaught = (choice) => Boolean(choice?.key.match(/^taught(:|$)/));

export class Painter {
  /** What the shown overlay's `load` gave, or null. */
  overlay = null;
  #choices = [];
  #painted = null; // tells which overlay was asked for last
  #hidden = "tissue"; // the overlay that `toggle` brings back
  #painting = new Latest((message) => {
    this.#show(null);
    paragraphs(byId("legend"), [message]);
  });

  /** `onChange` is called when the overlay or its key in the address has changed. */
  constructor(stage, store, labels, onChange) {
    Object.assign(this, { stage, store, labels, onChange });
    const card = byId("layers");
    card.open = !sessionStorage.getItem(FOLDED);
    card.addEventListener("toggle", () => sessionStorage.setItem(FOLDED, card.open ? "" : "yes"));
    byId("overlay").addEventListener("change", ({ target }) => this.choose(target.value));
    const slider = byId("opacity");
    slider.value = currentPlace().opacity ?? slider.value;
    slider.addEventListener("input", () => stage.setOpacity(slider.valueAsNumber));
    slider.addEventListener("change", () => this.paint());
    let couldClassify = labels.canClassify;
    labels.addEventListener("change", () => {
      if (labels.canClassify && !couldClassify) amend({ overlay: "taught" }); // the first fit is always shown
      couldClassify = labels.canClassify;
      this.#listChoices();
      this.paint();
    });
    this.#listChoices();
  }

  get showsTaught() {
    return isTaught(this.#find(currentPlace()));
  }

  choose(key) {
    amend({ overlay: key });
    this.paint();
  }

  toggle() {
    const shown = currentPlace().overlay;
    this.choose(shown ? null : this.#hidden);
    this.#hidden = shown ?? this.#hidden;
  }

  /** Forget the overlay of the slide that is being closed. */
  clear() {
    this.#painting.run();
    this.#painted = null;
    this.overlay = null;
    byId("layers").hidden = true;
  }

  paint() {
    this.#noteOpacity();
    const place = currentPlace();
    const choice = this.#find(place);
    byId("layers").hidden = !this.stage.tiles;
    byId("overlay").value = choice?.key ?? "";
    byId("overlay").querySelector("[value=similarity]").disabled = !place.from;
    setText("layers-title", choice ? titleOf(choice) : "No overlay");
    const query = choice?.key === "similarity" ? [place.from, place.qx, place.qy] : [];
    const wanted = { name: JSON.stringify([place.overlay, query]), revision: isTaught(choice) && this.labels.revision };
    // The user goes to a hit to decide its class, and so has to see its tissue.
    this.stage.leaveClear(isTaught(choice) && place.hx !== null ? [place.hx, place.hy] : null);
    if (this.stage.tiles && JSON.stringify(wanted) !== JSON.stringify(this.#painted)) {
      const isRefit = wanted.name === this.#painted?.name; // the old colours stay until the new ones are there
      this.#painted = wanted;
      if (!isRefit) this.#show(null);
      if (!this.overlay) paragraphs(byId("legend"), choice ? ["Working…"] : []);
      this.#painting.run((signal) => this.#load(choice, place, signal));
    }
    this.onChange();
  }

  async #load(choice, place, signal) {
    byId("legend").ariaBusy = true;
    if (!choice && place.overlay && place.overlay !== "similarity") {
      const message = `The address asks for the overlay “${place.overlay}”, which this viewer does not have.`;
      this.stage.notice(`${message} Its model, layer or class is missing, or has been changed.`);
    }
    const overlay = await choice?.load(this.stage.slide, place, signal);
    signal.throwIfAborted();
    this.#show(overlay ?? null);
  }

  #show(overlay) {
    this.overlay = overlay;
    this.stage.showOverlay(overlay, byId("opacity").valueAsNumber);
    const notes = (overlay?.notes ?? []).map((text) => element("p", { className: "quiet" }, text));
    byId("legend").replaceChildren(...(overlay?.legend ?? []), ...notes);
    byId("legend").ariaBusy = false;
    this.onChange();
  }

  #find({ overlay, from }) {
    if (!overlay || (overlay === "similarity" && !from)) return undefined;
    const choices = this.#choices;
    return choices.find(({ key }) => key === overlay) ?? choices.find(({ ending }) => ending && overlay.endsWith(ending));
  }

  /** The address keeps the opacity for a reload or a link, but Back does not change it. */
  #noteOpacity() {
    const { value, defaultValue, valueAsNumber } = byId("opacity");
    const opacity = value === defaultValue ? null : valueAsNumber;
    if (opacity !== currentPlace().opacity) amend({ opacity });
  }

  #listChoices() {
    const choices = listOverlays(this.store, this.labels);
    const keys = (list) => JSON.stringify(list.map(({ key }) => key));
    if (keys(choices) === keys(this.#choices)) return;
    this.#choices = choices;
    const menu = byId("overlay");
    menu.replaceChildren(element("option", { value: "" }, "None"));
    let parent = menu;
    for (const { key, label, group } of choices) {
      if (group && group !== parent.label) parent = menu.appendChild(element("optgroup", { label: group }));
      parent.append(element("option", { value: key }, label));
    }
  }
}
