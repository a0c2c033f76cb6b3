// Make the page show the place in the address, and turn what the user does into changes of that place.

import { getJson, getNumbers, Latest } from "./api.js";
import { byId, counted, element, paragraphs, whole } from "./dom.js";
import { Hits } from "./hits.js";
import { bindKeys } from "./keys.js";
import { SlideList } from "./list.js";
import { listOverlays } from "./overlays.js";
import { amend, currentPlace, go, NO_VIEW } from "./place.js";
import { Stage } from "./stage.js";
import { Tiles } from "./tiles.js";

const PAN_SHARE = 0.25;
const REST_MS = 100; // browsers limit how often an address may change
const NO_QUERY = { from: null, qx: null, qy: null, hx: null, hy: null };

const list = new SlideList((slide) => slide !== stage.slide?.id && go({ ...NO_VIEW, slide }));
const stage = new Stage({ onClick: choose, onHover: describe, onMove: remember });
const hits = new Hits();
const showing = new Latest((message) => (stage.slide ? stage.notice(message) : stage.clear(message)));
const painting = new Latest((message) => paragraphs(byId("legend"), [message]));

let overlays = listOverlays([]);
let arrived = false; // whether the map is at the address's place, so that its moves may be written there
let resting = null;
let tiles = null;
let overlay = null;
let painted = null; // what `overlay` is of
let hidden = "tissue"; // the overlay that the O key brings back

function show() {
  const place = currentPlace();
  arrived = false;
  list.mark(place.slide);
  hits.show(place);
  showing.run(async (signal) => {
    await stage.settled();
    signal.throwIfAborted();
    if (place.slide === stage.slide?.id) stage.look(place);
    else await open(place, signal);
    if (!stage.slide) return;
    arrived = true;
    const chosen = place.from === place.slide ? [place.qx, place.qy] : [null, null];
    stage.outline({ "hit-outline": [place.hx, place.hy], "query-outline": chosen });
    const { id, version, tile } = stage.slide;
    if (tile && !tiles) {
      const { values } = await getNumbers("coords", { slide: id, version }, signal);
      signal.throwIfAborted();
      tiles = new Tiles(values, tile);
    }
    paint();
  });
}

async function open(place, signal) {
  painting.run();
  tiles = overlay = painted = null;
  byId("layers").hidden = true;
  byId("name").textContent = byId("name").title = place.slide ?? "";
  byId("facts").textContent = "";
  stage.clear(place.slide ? null : "Choose a slide from the list.");
  if (!place.slide) return;
  const slide = await getJson("slide", { slide: place.slide }, signal);
  signal.throwIfAborted();
  const facts = [
    slide.patient,
    slide.size && `${slide.size.map(whole).join(" × ")} px`,
    slide.mpp && `${[...new Set(slide.mpp.map((mpp) => +mpp.toPrecision(3)))].join(" × ")} µm/px`,
    slide.tile && counted(slide.tiles, "tile"),
  ];
  byId("facts").textContent = facts.filter(Boolean).join(" · ");
  if (slide.size) stage.open(slide, place);
  else stage.clear(slide.problem);
}

function paint() {
  const place = currentPlace();
  const key = overlays.has(place.overlay) && (place.overlay !== "similarity" || place.from) ? place.overlay : "";
  const wanted = JSON.stringify(key === "similarity" ? [place.from, place.qx, place.qy] : key);
  byId("layers").hidden = !tiles;
  byId("overlay").value = key;
  byId("overlay").querySelector("[value=similarity]").disabled = !place.from;
  if (!tiles || wanted === painted) return;
  [painted, overlay] = [wanted, null];
  stage.showOverlay(null);
  paragraphs(byId("legend"), key ? ["Working…"] : []);
  painting.run(async (signal) => {
    if (!key) return;
    const loaded = await overlays.get(key).load(stage.slide, place, signal);
    signal.throwIfAborted();
    stage.showOverlay((overlay = loaded), tiles, byId("opacity").valueAsNumber);
    const notes = (overlay.notes ?? []).map((text) => element("p", { className: "quiet" }, text));
    byId("legend").replaceChildren(...overlay.legend, ...notes);
  });
}

function remember(view) {
  const { hash } = location;
  clearTimeout(resting);
  if (arrived) resting = setTimeout(() => location.hash === hash && amend(view), REST_MS);
}

const presentView = () => (arrived ? stage.view : {});

function setOverlay(key) {
  amend({ ...presentView(), overlay: key });
  hits.relink();
  paint();
}

function toggleOverlay() {
  const shown = currentPlace().overlay;
  setOverlay(shown ? null : hidden);
  hidden = shown ?? hidden;
}

function choose(x, y) {
  const row = tiles?.at(x, y) ?? -1;
  if (row < 0) {
    byId("readout").textContent = "No tile was embedded there. The Tissue overlay shows where they are.";
    return;
  }
  const [qx, qy] = tiles.corner(row);
  go({ ...NO_QUERY, ...presentView(), from: stage.slide.id, qx, qy, overlay: "similarity" });
}

function describe(x, y) {
  const row = overlay ? tiles.at(x, y) : -1;
  const parts = [`x ${whole(Math.floor(x))}, y ${whole(Math.floor(y))}`, row >= 0 && overlay.describe(row)];
  byId("readout").textContent = parts.filter(Boolean).join(" · ");
}

function listOptions() {
  let parent = byId("overlay");
  parent.replaceChildren(element("option", { value: "" }, "None"));
  for (const [value, { label, group }] of overlays) {
    if (group && group !== parent.label) parent = byId("overlay").appendChild(element("optgroup", { label: group }));
    parent.append(element("option", { value }, label));
  }
}

function listen() {
  const { map } = stage;
  const onSlide = (action) => () => stage.slide && action();
  const pan = (across, down) => onSlide(() => map.panBy(map.getSize().scaleBy({ x: across, y: down })));
  const [zoomIn, zoomOut] = [onSlide(() => map.zoomIn()), onSlide(() => map.zoomOut())];
  const arrows = {
    ArrowLeft: pan(-PAN_SHARE, 0),
    ArrowRight: pan(PAN_SHARE, 0),
    ArrowUp: pan(0, -PAN_SHARE),
    ArrowDown: pan(0, PAN_SHARE),
  };
  bindKeys([
    [{ "/": () => byId("filter").select() }, "/", "Filter the list; then ↓ and Enter"],
    [{ j: () => list.step(1), k: () => list.step(-1) }, "J  K", "Next slide, previous slide"],
    [arrows, "← ↑ → ↓", "Move"],
    [{ "+": zoomIn, "=": zoomIn, "-": zoomOut }, "+  −", "Zoom"],
    [{ 0: onSlide(() => stage.fit()) }, "0", "The whole slide"],
    [{ Enter: onSlide(() => choose(stage.view.x, stage.view.y)) }, "Enter", "Choose the tile in the middle"],
    [{ n: () => hits.step(1), p: () => hits.step(-1) }, "N  P", "Next hit, previous hit"],
    [{ o: toggleOverlay }, "O", "Hide or show the overlay"],
    [{ Escape: () => currentPlace().from && go({ ...NO_QUERY, ...presentView() }) }, "Esc", "Forget the chosen tile"],
  ]);
  byId("overlay").addEventListener("change", ({ target }) => setOverlay(target.value));
  byId("opacity").addEventListener("input", ({ target }) => stage.setOpacity(target.valueAsNumber));
  byId("exclude").addEventListener("change", ({ target }) => go({ ...presentView(), exclude: target.value }));
  addEventListener("hashchange", show);
}

async function start() {
  const store = await getJson("store");
  byId("store").textContent = byId("store").title = [store.name, store.encoder].filter(Boolean).join(" · ");
  overlays = listOverlays(store.models);
  listOptions();
  list.fill(store.ids.map((id) => [id]));
  listen();
  show();
  list.fill(await getJson("status")); // seconds, on a large store
}

start().catch((error) => (stage.slide ? stage.notice(error.message) : stage.clear(error.message)));
