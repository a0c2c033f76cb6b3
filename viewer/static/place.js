// Where the user is, kept after the # of the address, which no request carries. Links and Back follow from that.
//   slide, x, y, z   the slide, the middle of the view in level-0 pixels, and the zoom (0 is full size, -1 is half)
//   overlay          a key from overlays.js
//   opacity          that of the overlay, from 0 to 1
//   from, qx, qy     the slide and corner of the tile that was clicked
//   exclude          "slide" or "patient", to leave its slide or its patient out of the search
//   hx, hy           the corner of the hit that was followed

import { parameters } from "./api.js";

const TEXTS = ["slide", "overlay", "from", "exclude"];
const NUMBERS = ["x", "y", "z", "qx", "qy", "hx", "hy", "opacity"];
const REST_MS = 100; // browsers limit how often an address may change

export const NO_VIEW = { x: null, y: null, z: null, hx: null, hy: null };
export const NO_QUERY = { from: null, qx: null, qy: null, hx: null, hy: null };

let show = () => {};
let shownHash = location.hash; // differs from the address between Back and its event
let unwrittenView = null;
let timer = null;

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

/** Call `onPlace` now, and whenever the user goes to another place. */
export function follow(onPlace) {
  show = () => {
    unwrittenView = null;
    shownHash = location.hash;
    onPlace();
  };
  addEventListener("hashchange", show);
  show();
}

/** Note the view in the address, once it has come to rest. */
export function remember(view) {
  unwrittenView = view;
  clearTimeout(timer);
  timer = setTimeout(writeView, REST_MS);
}

function writeView() {
  if (unwrittenView) amend({});
}

/** Note a change in the address, without a step in the history. */
export function amend(changes) {
  if (location.hash !== shownHash) return;
  history.replaceState(null, "", link({ ...unwrittenView, ...changes }));
  unwrittenView = null;
  shownHash = location.hash;
}

/** Take a step that Back undoes. The page follows at once, so that the next key press already counts from there. */
export function go(changes) {
  writeView();
  if (link(changes) !== link({})) history.pushState(null, "", link(changes));
  show();
}

/** Put another place in the stead of this one, and show it. */
export function replace(changes) {
  amend(changes);
  show();
}
