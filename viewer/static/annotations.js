// The outlines of the open slide's annotations, and their key.

import { getJson, Latest } from "./api.js";
import { classColour, css, swatch } from "./colours.js";
import { byId, element, paragraphs } from "./dom.js";
import { canvas, layerGroup, polygon } from "./leaflet.js";

export class Annotations {
  #outlines = layerGroup();
  #asking = new Latest((message) => paragraphs(byId("annotation-key"), [message]));

  constructor(map) {
    this.map = map;
    map.createPane("annotations").style.zIndex = 390; // above the overlay, and below the outlines of tiles
    this.renderer = canvas({ pane: "annotations" });
    byId("annotations").hidden = false;
    byId("show-annotations").addEventListener("change", () => this.#update());
  }

  /** Draw those of `slide`, or with null take them away. */
  show(slide) {
    this.#outlines.clearLayers();
    byId("annotation-key").replaceChildren();
    this.#asking.run(async (signal) => {
      if (!slide) return;
      const { classes, notes } = await getJson("annotations", { slide: slide.id, version: slide.version }, signal);
      const style = { renderer: this.renderer, fill: false, interactive: false };
      const ringsOf = (each) => each.rings.map((ring) => [ring.map(([x, y]) => [y, x])]);
      // A white edge keeps every colour visible on dark tissue, and on an overlay of the same colour.
      for (const each of classes) polygon(ringsOf(each), { ...style, color: "#fff", weight: 5 }).addTo(this.#outlines);
      for (const each of classes) {
        const colour = classColour(each.number);
        polygon(ringsOf(each), { ...style, color: css(colour), weight: 3 }).addTo(this.#outlines);
        byId("annotation-key").append(swatch(colour, each.name));
      }
      byId("annotation-key").append(...notes.map((text) => element("p", { className: "quiet" }, text)));
      this.#update();
    });
  }

  toggle() {
    byId("show-annotations").click();
  }

  #update() {
    const { checked } = byId("show-annotations");
    byId("annotation-key").hidden = !checked;
    if (checked) this.#outlines.addTo(this.map);
    else this.#outlines.remove();
  }
}
