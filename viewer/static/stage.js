// The slide on the screen: its pixels, one overlay, and the outlines of labelled tiles, the chosen tile and a hit.

import { byId, paragraphs } from "./dom.js";
import { drawPowers, drawScale, Navigator } from "./instruments.js";
import { OverlayLayer, SlideLayer } from "./layers.js";
import { circleMarker, CRS, layerGroup, map as createMap, rectangle, Transformation } from "./leaflet.js";

const MAX_ZOOM = 2;
const HIT_SHARE = 0.2; // of the view's shorter side, that a tile takes when it is gone to
const AT_ONCE = { animate: false }; // Leaflet drops or shortens a move that comes during an animation
const DAMAGED = "Grey areas could not be read: the file is damaged there. Another zoom may show them.";

export class Stage {
  slide = null;
  tiles = null;
  #mouse = null; // its place in the map's box, unless the keyboard was used last
  #labels = layerGroup();
  #pixels = null;
  #overlay = null;
  #clearTile = null;
  #outlines = layerGroup();
  #notices = new Set();
  #zoomEnded = Promise.resolve();

  /**
   * `onClick` gets {x, y} in level-0 pixels, and may return a function that takes its effect back.
   * `onPoint` is called when `point` may have changed. `onMove` gets {x, y, z}.
   */
  constructor({ onClick, onPoint, onMove }) {
    const map = createMap("map", {
      crs: CRS.Simple,
      attributionControl: false,
      zoomControl: false,
      doubleClickZoom: false,
      keyboard: false,
      trackResize: false,
      zoomSnap: 0,
      wheelDebounceTime: 20,
      wheelPxPerZoomLevel: 50,
      maxZoom: MAX_ZOOM,
    });
    Object.assign(this, { map, onPoint });
    this.navigator = new Navigator(this);
    this.#labels.addTo(map);
    this.#outlines.addTo(map);
    new ResizeObserver(() => map.invalidateSize(AT_ONCE)).observe(byId("map"));

    // How slow a double-click may be is the user's own setting, so its first click can only be told afterwards.
    let takeBack = null;
    map.on("click", ({ latlng, originalEvent }) => {
      if (originalEvent.detail < 2) takeBack = onClick({ x: latlng.lng, y: latlng.lat });
    });
    map.on("dblclick", async ({ containerPoint, originalEvent }) => {
      const undo = takeBack;
      takeBack = null;
      await undo?.();
      if (this.slide) map.setZoomAround(containerPoint, map.getZoom() + (originalEvent.shiftKey ? -1 : 1));
    });
    byId("map").addEventListener("pointermove", (event) => this.#pointAt(map.mouseEventToContainerPoint(event)));
    byId("map").addEventListener("pointerleave", () => this.pointAtMiddle());
    map.on("zoomanim", () => (this.#zoomEnded = new Promise((resolve) => map.once("zoomend", resolve))));
    map.on("move zoom moveend", () => {
      if (!this.slide) return;
      drawScale(this);
      this.navigator.drawViewport();
      onPoint();
    });
    map.on("moveend", () => this.slide && onMove(this.view));
  }

  get view() {
    const { lng, lat } = this.map.getCenter();
    return { x: Math.round(lng), y: Math.round(lat), z: +this.map.getZoom().toFixed(3) };
  }

  /** The level-0 {x, y} under the mouse or, after a key press, under the crosshair. Null without a slide. */
  get point() {
    if (!this.slide) return null;
    if (!this.#mouse) return this.view;
    const { lng, lat } = this.map.containerPointToLatLng(this.#mouse);
    return { x: lng, y: lat };
  }

  pointAtMiddle() {
    this.#pointAt(null);
  }

  /** Move by these shares of the view's width and height. */
  pan(across, down) {
    this.map.panBy(this.map.getSize().scaleBy({ x: across, y: down }), AT_ONCE);
  }

  zoomTo(zoom) {
    this.map.setZoom(zoom, AT_ONCE);
  }

  zoomBy(steps) {
    this.zoomTo(this.map.getZoom() + steps);
  }

  /** Leaflet finishes a zoom that it has begun, whatever it is told meanwhile, so a new view waits for this. */
  settled() {
    return this.#zoomEnded;
  }

  /** Take the slide away, and say why if `message` is given. */
  clear(message = null) {
    this.slide = null;
    this.tiles = null;
    this.#labels.clearLayers();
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
    byId("crosshair").hidden = true;
    byId("map").ariaBusy = !message;
    byId("sharpening").textContent = "";
    byId("readout").textContent = "";
  }

  open(slide, place) {
    this.clear();
    this.notice(...(slide.problem ? [slide.problem] : []), ...slide.notes);
    const { map } = this;
    map.invalidateSize(AT_ONCE);
    map.options.crs = { ...CRS.Simple, transformation: new Transformation(slide.stretch[0], 0, slide.stretch[1], 0) };
    this.slide = slide;
    map.options.minZoom = Math.min(this.#zoomToFit(slide.size) - 1, 0);
    this.look(place, { reset: true });
    drawPowers(this);
    byId("scale").hidden = false;
    this.#pointAt(this.#mouse);
    byId("map").ariaBusy = !slide.problem;
    if (!slide.problem) this.#showPixels(slide);
  }

  /** Go to the place's view; without one to its hit; without that to the whole slide. */
  look({ x, y, z, hx, hy }, options = AT_ONCE) {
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
  showOverlay(overlay, opacity) {
    const { tiles } = this;
    if (!overlay) {
      this.#overlay?.remove();
      this.#overlay = null;
      return;
    }
    const colours = new Uint8ClampedArray(4 * tiles.count).fill(255);
    for (let row = 0; row < tiles.count; row++) colours.set(overlay.colour(row), 4 * row);
    this.#overlay ??= new OverlayLayer(this.slide, tiles).setOpacity(opacity);
    this.#overlay.paint({ colours, outlined: overlay.outlined, clearTile: this.#clearTile });
    this.#overlay.addTo(this.map);
  }

  /** Keep the overlay off the tile with this corner, or with null off none. */
  leaveClear(corner) {
    if (`${corner}` === `${this.#clearTile}`) return;
    this.#clearTile = corner;
    this.#overlay?.paint({ clearTile: corner });
  }

  setOpacity(opacity) {
    this.#overlay?.setOpacity(opacity);
  }

  /** `corners` maps a CSS class to the corner of a tile. */
  outline(corners) {
    this.#outlines.clearLayers();
    for (const [className, [x, y]] of Object.entries(corners)) {
      if (!this.slide.tile || x === null || y === null) continue;
      this.#outlineTile(this.#outlines, x, y, { className });
    }
  }

  /** Each of `marks` has a tile's corner as x and y, and a CSS colour. The dot shows where a tile is too small to. */
  showLabels(marks) {
    this.#labels.clearLayers();
    if (!this.slide?.tile) return;
    const [width, height] = this.slide.tile;
    for (const { x, y, colour } of marks) {
      this.#outlineTile(this.#labels, x, y, { color: colour });
      const dot = { className: "label-dot", radius: 6, color: "#fff", weight: 2, fillColor: colour, fillOpacity: 1 };
      this.#labels.addLayer(circleMarker([y + height / 2, x + width / 2], { ...dot, interactive: false }));
    }
  }

  notice(...messages) {
    for (const message of messages) this.#notices.add(message);
    paragraphs(byId("notices"), [...this.#notices]);
  }

  #pointAt(mouse) {
    this.#mouse = mouse;
    byId("crosshair").hidden = Boolean(mouse) || !this.slide;
    this.onPoint();
  }

  #outlineTile(group, x, y, look) {
    const box = [[y, x], [y + this.slide.tile[1], x + this.slide.tile[0]]];
    const style = { fill: false, interactive: false, lineJoin: "miter" };
    group.addLayer(rectangle(box, { ...style, color: "#000", weight: 5 }));
    group.addLayer(rectangle(box, { ...style, ...look, weight: 3 }));
  }

  #zoomToFit([width, height]) {
    const { x, y } = this.map.getSize();
    const { stretch } = this.slide;
    return Math.log2(Math.min(Math.max(x, 64) / (width * stretch[0]), Math.max(y, 64) / (height * stretch[1])));
  }

  #showPixels(slide) {
    const layer = new SlideLayer(slide);
    this.#pixels = layer;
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
