// Colours as [red, green, blue] or [red, green, blue, alpha], each from 0 to 255, and the legends that explain them.

import { element } from "./dom.js";

// Ever lighter, and clearer at the low end, so that the tissue shows where there is nothing to point out.
const RAMP = [[20, 12, 70, 70], [40, 80, 150, 130], [25, 150, 140, 210], [120, 205, 80, 255], [255, 235, 40, 255]];

export const CLEAR = [0, 0, 0, 0];

let palette = [];

/** The colours of classes come from the server, so that they are those of the reports. */
export function setPalette(colours) {
  palette = colours;
}

export const classColour = (number) => palette[number % palette.length];
export const css = ([red, green, blue, alpha = 255]) => `rgb(${red} ${green} ${blue} / ${alpha / 255})`;

/** Black or white, whichever can be read on `colour`. */
export function inkOn([red, green, blue]) {
  return 0.3 * red + 0.59 * green + 0.11 * blue > 125 ? "#000" : "#fff";
}

/** The colour of a value that lies this `share` of the way along the scale. */
export function ramp(share) {
  if (Number.isNaN(share)) return CLEAR;
  const at = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1);
  const low = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[low].map((value, band) => value + (at - low) * (RAMP[low + 1][band] - value));
}

export function swatch(colour, ...label) {
  return element("p", {}, element("span", { className: "swatch", style: { background: css(colour) } }), ...label);
}

/** The nodes of the ramp's legend, with `marks` spread evenly below it. */
export function scale(title, ...marks) {
  const background = `linear-gradient(to right, ${RAMP.map(css).join(", ")}), #fff`;
  const ends = element("div", { className: "ends quiet" }, ...marks.map((mark) => element("span", {}, mark)));
  return [element("p", {}, title), element("div", { className: "ramp", style: { background } }), ends];
}
