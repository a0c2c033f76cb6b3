// The slide on the screen: its pixels, one overlay, and the outlines of the chosen tile and of a hit.

import { byId, paragraphs } from "./dom.js";
import { drawPowers, drawScale, Navigator } from "./instruments.js";
import { OverlayLayer, SlideLayer } from "./layers.js";
import { CRS, layerGroup, map as createMap, rectangle, Transformation } from "./leaflet.js";

const MAX_ZOOM = 2;
const HIT_SHARE = 0.2; // of the view's shorter side, that a tile takes when it is gone to
const DOUBLE_CLICK_MS = 250;
const DAMAGED = "Grey areas could not be read: the file is damaged there. Another zoom may show them.";

export class Stage {
  slide = null;
  #pixels = null;
  #overlay = null;
  #outlines = layerGroup();
  #notices = new Set();
  #zoomEnded = Promise.resolve();

  /** `onClick` and `onHover` get level-0 x, y. `onMove` gets {x, y, z}. */
  constructor({ onClick, onHover, onMove }) {
    const map = (this.map = createMap("map", {
      crs: CRS.Simple,
      attributionControl: false,
      zoomControl: false,
      keyboard: false,
      trackResize: false,
      zoomSnap: 0,
      wheelDebounceTime: 20,
      wheelPxPerZoomLevel: 50,
      maxZoom: MAX_ZOOM,
    }));
    this.navigator = new Navigator(this);
    this.#outlines.addTo(map);
    new ResizeObserver(() => map.invalidateSize({ animate: false })).observe(byId("map"));

    let click;
    map.on("click", ({ latlng }) => {
      clearTimeout(click);
      const { slide } = this;
      click = setTimeout(() => slide === this.slide && onClick(latlng.lng, latlng.lat), DOUBLE_CLICK_MS);
    });
    map.on("dblclick", () => clearTimeout(click));
    map.on("mousemove", ({ latlng }) => this.slide && onHover(latlng.lng, latlng.lat));
    map.on("zoomanim", () => (this.#zoomEnded = new Promise((resolve) => map.once("zoomend", resolve))));
    map.on("move zoom moveend", () => {
      if (!this.slide) return;
      drawScale(this);
      this.navigator.drawViewport();
    });
    map.on("moveend", () => this.slide && onMove(this.view));
  }

  get view() {
    const { lng, lat } = this.map.getCenter();
    return { x: Math.round(lng), y: Math.round(lat), z: +this.map.getZoom().toFixed(3) };
  }

  /** Leaflet finishes a zoom that it has begun, whatever it is told meanwhile, so a new view waits for this. */
  settled() {
    return this.#zoomEnded;
  }

  /** Take the slide away, and say why if `message` is given. */
  clear(message = null) {
    this.slide = null;
    this.#pixels?.remove();
    this.#pixels = null;
    this.showOverlay(null);
    this.#outlines.clearLayers();
    this.navigator.show(null);
    this.#notices.clear();
    this.notice();
    drawPowers(this);
    Object.assign(byId("message"), { textContent: message, hidden: !message });
    byId("scale").hidden = true;
    byId("map").ariaBusy = !message;
    byId("sharpening").textContent = byId("readout").textContent = "";
  }

  open(slide, place) {
    this.clear();
    this.notice(...(slide.problem ? [slide.problem] : []), ...slide.notes);
    const { map } = this;
    map.invalidateSize({ animate: false });
    map.options.crs = { ...CRS.Simple, transformation: new Transformation(slide.stretch[0], 0, slide.stretch[1], 0) };
    this.slide = slide;
    map.options.minZoom = Math.min(this.#zoomToFit(slide.size) - 1, 0);
    this.look(place, { reset: true });
    drawPowers(this);
    byId("scale").hidden = false;
    byId("map").ariaBusy = !slide.problem;
    if (!slide.problem) this.#showPixels(slide);
  }

  /** Go to the place's view; without one to its hit; without that to the whole slide. */
  look({ x, y, z, hx, hy }, options = {}) {
    const { size, tile } = this.slide;
    if ([x, y, z].every(Number.isFinite)) {
      const now = options.reset ? {} : this.view;
      if (x !== now.x || y !== now.y || z !== now.z) this.map.setView([y, x], z, options);
    } else if ([hx, hy].every(Number.isFinite) && tile) {
      const zoom = Math.min(this.#zoomToFit(tile) + Math.log2(HIT_SHARE), 0);
      this.map.setView([hy + tile[1] / 2, hx + tile[0] / 2], zoom, options);
    } else {
      this.map.setView([size[1] / 2, size[0] / 2], this.#zoomToFit(size) - 0.05, options);
    }
  }

  fit() {
    this.look({});
  }

  /** `overlay` is what a loader of overlays.js gives, or null. */
  showOverlay(overlay, tiles, opacity) {
    this.#overlay?.remove();
    this.#overlay = null;
    if (!overlay) return;
    const colours = new Uint8ClampedArray(4 * tiles.count).fill(255);
    for (let row = 0; row < tiles.count; row++) colours.set(overlay.colour(row), 4 * row);
    this.#overlay = new OverlayLayer(this.slide, tiles, colours, overlay.outlined).setOpacity(opacity).addTo(this.map);
  }

  setOpacity(opacity) {
    this.#overlay?.setOpacity(opacity);
  }

  /** `corners` maps a CSS class to the corner of a tile. */
  outline(corners) {
    this.#outlines.clearLayers();
    for (const [className, [x, y]] of Object.entries(corners)) {
      if (!this.slide.tile || x === null || y === null) continue;
      const box = [[y, x], [y + this.slide.tile[1], x + this.slide.tile[0]]];
      const style = { fill: false, interactive: false, lineJoin: "miter" };
      this.#outlines.addLayer(rectangle(box, { ...style, color: "#000", weight: 5 }));
      this.#outlines.addLayer(rectangle(box, { ...style, className, weight: 3 }));
    }
  }

  notice(...messages) {
    for (const message of messages) this.#notices.add(message);
    paragraphs(byId("notices"), [...this.#notices]);
  }

  #zoomToFit([width, height]) {
    const [{ x, y }, { stretch }] = [this.map.getSize(), this.slide];
    return Math.log2(Math.min(Math.max(x, 64) / (width * stretch[0]), Math.max(y, 64) / (height * stretch[1])));
  }

  #showPixels(slide) {
    const layer = (this.#pixels = new SlideLayer(slide));
    layer.on("loading load", ({ type }) => (byId("map").ariaBusy = type === "loading"));
    layer.on("problem", ({ message }) => this.notice(message));
    layer.on("picture tileunload", ({ damaged }) => {
      if (damaged) this.notice(DAMAGED);
      const percent = Math.floor(100 * layer.progress + 1e-6);
      byId("sharpening").textContent = percent < 100 ? `No pyramid level fits this zoom: ${percent}% read` : "";
    });
    layer.once("load", () => this.navigator.show(slide));
    layer.addTo(this.map);
  }
}
