// The two Leaflet layers: the slide's pixels, and an overlay's colours. A LatLng is (y, x) in level-0 pixels.

import { getPictures } from "./api.js";
import { element } from "./dom.js";
import { GridLayer, latLngBounds } from "./leaflet.js";

const OVERLAY_PX = 256;
const MIN_OUTLINED_PX = 10;
const OUTLINE = [0, 70, 30, 255];

const everywhere = (slide) => ({ bounds: latLngBounds([0, 0], slide.size.toReversed()), minZoom: -30 });

/** Between two tiles the line is drawn once, by the lower or right one. */
const isEdge = (owners, at, side) =>
  owners[at - 1] !== owners[at] || owners[at - side] !== owners[at] || owners[at + 1] < 0 || owners[at + side] < 0;

/** Fires "picture" with the server's facts about each, and "problem" with a message. */
export class SlideLayer extends GridLayer {
  #requests = new Map(); // by canvas

  constructor(slide) {
    const detail = devicePixelRatio > 1.2 ? 1 : 0; // a dense screen gets the next finer level
    const tileSize = slide.square / 2 ** detail;
    super({ ...everywhere(slide), tileSize, maxNativeZoom: -detail, zIndex: 1, updateWhenZooming: false });
    Object.assign(this, { slide, detail });
    this.on("tileunload tileabort", ({ tile }) => {
      this.#requests.get(tile)?.controller.abort();
      this.#requests.delete(tile);
    });
    // Each square runs on under its neighbours, or a hairline would show between them at some zooms.
    this.on("tileloadstart", ({ tile }) => {
      tile.style.width = tile.style.height = `${tileSize * (tile.width / slide.square)}px`;
    });
  }

  /** Without this event, the old squares stay in sight after a jump in zoom, until the new ones cover them. */
  getEvents() {
    const { viewprereset, ...events } = super.getEvents();
    return events;
  }

  /** The share of the work done on the squares in sight. */
  get progress() {
    const shares = [...this.#requests.values()].map(({ progress }) => progress).filter((share) => share !== null);
    return shares.reduce((sum, share) => sum + share / shares.length, 0) || 1;
  }

  createTile({ x: column, y: row, z }, done) {
    const { id, version, size, stretch, square } = this.slide;
    const halvings = -z - this.detail;
    const side = square + 2 ** this.detail;
    const canvas = element("canvas", { width: side, height: side });
    const [width, height] = [column, row].map((at, axis) => (size[axis] * stretch[axis]) / 2 ** halvings - at * square);
    const request = { controller: new AbortController(), progress: null };
    const { signal } = request.controller;
    this.#requests.set(canvas, request);

    getPictures("square", { slide: id, version, halvings, column, row }, signal, (bitmap, facts) => {
      const context = canvas.getContext("2d");
      context.drawImage(bitmap, 0, 0, side, side);
      context.drawImage(bitmap, 0, 0);
      if (width < side) context.clearRect(width, 0, side, side);
      if (height < side) context.clearRect(0, height, side, side);
      const first = request.progress === null;
      request.progress = facts.progress;
      if (first) done(null, canvas);
      this.fire("picture", facts);
    }).catch((error) => {
      if (signal.aborted) return;
      this.fire("problem", { message: error.message });
      if (request.progress === null) done(error, canvas);
      request.progress = null;
    });
    return canvas;
  }
}

/** It is drawn anew at each zoom, to keep the tiles' edges sharp. */
export class OverlayLayer extends GridLayer {
  #squares = new Map(); // from each canvas to its place

  constructor(slide, tiles) {
    super({ ...everywhere(slide), tileSize: OVERLAY_PX, zIndex: 2, className: "overlay", updateWhenZooming: false });
    Object.assign(this, { slide, tiles });
    this.on("tileunload tileabort", ({ tile }) => this.#squares.delete(tile));
  }

  /**
   * Change any of `colours`, a Uint8ClampedArray of R, G, B, A for each tile; `outlined`; and `clearTile`, the corner
   * of a tile that is not painted. The squares are painted over, so that nothing blinks.
   */
  paint(changes) {
    Object.assign(this, changes);
    for (const [canvas, place] of this.#squares) this.#draw(canvas, place);
  }

  createTile(place) {
    const canvas = element("canvas", { width: OVERLAY_PX, height: OVERLAY_PX });
    this.#squares.set(canvas, place);
    this.#draw(canvas, place);
    return canvas;
  }

  #draw(canvas, { x: column, y: row, z }) {
    const step = this.slide.stretch.map((factor) => 2 ** -z / factor);
    const corner = [column, row].map((at, axis) => (at * OVERLAY_PX - 1) * step[axis]);
    const side = OVERLAY_PX + 2; // with a margin, to find the edges in
    const owners = this.tiles.owners(corner, step, side);
    const outlined = this.outlined && this.tiles.width / step[0] >= MIN_OUTLINED_PX;
    const image = new ImageData(OVERLAY_PX, OVERLAY_PX);
    const { colours } = this;
    const { data } = image;
    for (let y = 1, out = 0; y <= OVERLAY_PX; y++) {
      for (let at = y * side + 1; at <= y * side + OVERLAY_PX; at++, out += 4) {
        const owner = owners[at];
        if (owner < 0) continue;
        const edge = outlined && isEdge(owners, at, side);
        for (let band = 0; band < 4; band++) data[out + band] = edge ? OUTLINE[band] : colours[4 * owner + band];
      }
    }
    const context = canvas.getContext("2d");
    context.putImageData(image, 0, 0);
    if (this.clearTile) {
      const [left, top] = this.clearTile.map((at, axis) => (at - corner[axis]) / step[axis] - 1);
      context.clearRect(left, top, this.tiles.width / step[0], this.tiles.height / step[1]);
    }
  }
}
