// What tells the user where they are: the scale bar, the magnification, and the small map of the whole slide.

import { getPictures, Latest } from "./api.js";
import { byId, element } from "./dom.js";

const BAR_PX = 140; // at most
const NAVIGATOR_PX = 170;
const MPP_AT_1X = 10;
const POWERS = [1, 2, 5, 10, 20, 40];

/** The zoom at which a screen pixel covers what a scanner's does with that objective. */
const zoomOf = (slide, power) => Math.log2((slide.mpp[0] / slide.stretch[0]) * (power / MPP_AT_1X));

export function drawPowers(stage) {
  const { slide, map } = stage;
  const button = (label, onclick, ariaLabel = label) => element("button", { onclick, ariaLabel }, label);
  const offered = slide?.mpp ? POWERS.filter((power) => zoomOf(slide, power) >= map.getMinZoom()) : [];
  const buttons = [
    button("−", () => stage.zoomBy(-1), "Zoom out"),
    button("+", () => stage.zoomBy(1), "Zoom in"),
    button("Fit", () => stage.fit()),
    ...offered.map((power) => button(`${power}×`, () => stage.zoomTo(zoomOf(slide, power)))),
  ];
  byId("powers").replaceChildren(...(slide ? buttons : []));
}

export function drawScale({ slide, map }) {
  const perPixel = (slide.mpp?.[0] ?? 1) / slide.stretch[0] / 2 ** map.getZoom(); // microns, or else level-0 pixels
  const decade = 10 ** Math.floor(Math.log10(perPixel * BAR_PX));
  const length = [5, 2, 1].map((digit) => digit * decade).find((round) => round <= perPixel * BAR_PX) ?? decade;
  const [amount, unit] = !slide.mpp ? [length, "px"] : length >= 1000 ? [length / 1000, "mm"] : [length, "µm"];
  byId("bar").style.width = `${length / perPixel}px`;
  byId("length").textContent = `${+amount.toPrecision(1)} ${unit}`;
  const power = `${+(MPP_AT_1X / perPixel).toPrecision(2)}×${map.getZoom() > 0.1 ? ", beyond the scan's detail" : ""}`;
  byId("power").textContent = slide.mpp ? power : "scale unknown";
}

export class Navigator {
  #picture = new Latest(() => {}); // the main view reports the same problem

  constructor(stage) {
    this.stage = stage;
    this.canvas = byId("navigator").firstElementChild;
    const follow = (event) => {
      if (event.buttons !== 1) return;
      const { clientWidth, clientHeight } = this.canvas;
      const [width, height] = stage.slide.size;
      const middle = [(event.offsetY / clientHeight) * height, (event.offsetX / clientWidth) * width];
      stage.map.panTo(middle, { animate: false });
    };
    this.canvas.addEventListener("pointerdown", follow);
    this.canvas.addEventListener("pointermove", follow);
  }

  show(slide) {
    byId("navigator").hidden = true;
    this.#picture.run(async (signal) => {
      if (!slide || slide.problem) return;
      const sides = slide.size.map((side, axis) => side * slide.stretch[axis]);
      const halvings = Math.max(0, Math.ceil(Math.log2(Math.max(...sides) / slide.square)));
      [this.canvas.width, this.canvas.height] = sides.map((side) => Math.max(1, Math.round(side / 2 ** halvings)));
      const [width, height] = sides.map((side) => `${(side / Math.max(...sides)) * NAVIGATOR_PX}px`);
      Object.assign(this.canvas.style, { width, height });
      const whole = { slide: slide.id, version: slide.version, halvings, column: 0, row: 0 };
      await getPictures("square", whole, signal, (bitmap) => {
        this.canvas.getContext("2d").drawImage(bitmap, 0, 0);
        byId("navigator").hidden = false;
      });
    });
  }

  drawViewport() {
    const bounds = this.stage.map.getBounds();
    const [width, height] = this.stage.slide.size;
    byId("navigator").classList.toggle("needless", bounds.contains([[0, 0], [height, width]]));
    const share = (value, of) => `${100 * Math.min(Math.max(value / of, 0), 1)}%`;
    Object.assign(byId("viewport").style, {
      left: share(bounds.getWest(), width),
      right: share(width - bounds.getEast(), width),
      top: share(bounds.getSouth(), height),
      bottom: share(height - bounds.getNorth(), height),
    });
  }
}
