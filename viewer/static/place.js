// Where the user is, kept after the # of the address, which no request carries. Links and Back follow from that.
//   slide, x, y, z   the slide, the middle of the view in level-0 pixels, and the zoom (0 is full size, -1 is half)
//   overlay          a key from overlays.js
//   from, qx, qy     the slide and corner of the tile that was clicked;  exclude: "slide" or "patient"
//   hx, hy           the corner of the hit that was followed

import { parameters } from "./api.js";

const TEXTS = ["slide", "overlay", "from", "exclude"];
const NUMBERS = ["x", "y", "z", "qx", "qy", "hx", "hy"];

export const NO_VIEW = { x: null, y: null, z: null, hx: null, hy: null };

export function currentPlace() {
  const given = new URLSearchParams(location.hash.slice(1));
  const number = (text) => (text && Math.abs(text) < 1e7 ? Number(text) : null);
  const place = Object.fromEntries([
    ...TEXTS.map((key) => [key, given.get(key) || null]),
    ...NUMBERS.map((key) => [key, number(given.get(key))]),
  ]);
  return [place.qx, place.qy].every(Number.isInteger) ? place : { ...place, from: null };
}

export const link = (changes) => `#${parameters({ ...currentPlace(), ...changes })}`;

/** Note a change in the address, without a step in the history. */
export function amend(changes) {
  history.replaceState(null, "", link(changes));
}

/** Take a step that Back undoes. The page follows the address. */
export function go(changes) {
  location.hash = link(changes);
}
