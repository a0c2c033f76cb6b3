// Make the page show the place in the address, and turn what the user does into changes of that place or of the labels.

import { Annotations } from "./annotations.js";
import { getJson, getNumbers, Latest } from "./api.js";
import { classColour, css, setPalette } from "./colours.js";
import { byId, setText, whole } from "./dom.js";
import { showFacts, showName } from "./heading.js";
import { Hits } from "./hits.js";
import { bindKeys } from "./keys.js";
import { Labels } from "./labels.js";
import { SlideList } from "./list.js";
import { Painter } from "./painter.js";
import { currentPlace, follow, go, NO_QUERY, NO_VIEW, remember, replace } from "./place.js";
import { Stage } from "./stage.js";
import { Ranking, UnsureTiles } from "./survey.js";
import { TeachingPanel } from "./teaching.js";
import { Tiles } from "./tiles.js";

const PAN_SHARE = 0.25;
const DOUBLE_CLICK_MS = 250; // a search waits this long for a second click, and a later one takes it back
const NO_TILE = "No tile was embedded there. The Tissue overlay shows where they are.";

const labels = new Labels();
const list = new SlideList((slide) => slide !== currentPlace().slide && go({ ...NO_VIEW, slide }));
const stage = new Stage({ onClick: click, onPoint: describe, onMove: (view) => arrived && remember(view) });
const teaching = new TeachingPanel(labels);
const hits = new Hits(labels);
const unsure = new UnsureTiles(labels);
const showing = new Latest(complain);
new Ranking(labels, list);

let store = null;
let painter = null;
let annotations = null;
let arrived = false; // whether the map is at the address's place, so that its moves may be written there

function complain(message) {
  if (stage.slide) stage.notice(message);
  else stage.clear(message);
}

function show() {
  const place = currentPlace();
  arrived = false;
  list.mark(place.slide);
  hits.show(place);
  unsure.cards.update();
  showing.run(async (signal) => {
    await stage.settled();
    signal.throwIfAborted();
    if (place.slide === stage.slide?.id) stage.look(place);
    else await open(place, signal);
    if (!stage.slide) return;
    arrived = true;
    const chosen = place.from === place.slide ? [place.qx, place.qy] : [null, null];
    stage.outline({ "hit-outline": [place.hx, place.hy], "query-outline": chosen });
    if (stage.slide.tile && !stage.tiles) {
      const { values } = await getNumbers("coords", stage.slide, {}, signal);
      stage.tiles = new Tiles(values, stage.slide.tile);
    }
    painter.paint();
  });
}

async function open(place, signal) {
  painter.clear();
  annotations?.show(null);
  showName(place.slide);
  stage.clear(place.slide ? null : "Choose a slide from the list.");
  if (!place.slide) return;
  const slide = await getJson("slide", { slide: place.slide }, signal);
  showFacts(slide, store.models.length > 0);
  if (!slide.size) {
    stage.clear(slide.problem);
    return;
  }
  stage.open(slide, place);
  annotations?.show(slide);
  showLabels();
}

function showLabels() {
  const own = labels.labels.filter(([slide]) => slide === stage.slide?.id);
  stage.showLabels(own.map(([, x, y, name]) => ({ x, y, colour: css(classColour(labels.numberOf(name))) })));
}

/** The open slide's tile at a point, or null. */
function tileAt(point) {
  const row = stage.tiles?.at(point.x, point.y) ?? -1;
  if (row < 0) return null;
  const [x, y] = stage.tiles.corner(row);
  return { slide: stage.slide.id, version: stage.slide.version, x, y, row };
}

/** Call `action` with the tile at a point, or say that there is none. */
function withTile(point, action) {
  const tile = tileAt(point);
  if (tile) return action(tile);
  setText("readout", NO_TILE);
  return null;
}

/** Mark or choose the tile at a point. Returns what takes that back, should the click be half of a double-click. */
function click(point) {
  return withTile(point, (tile) => (teaching.active === null ? chooseSoon(tile) : markOrUnmark(tile)));
}

function markOrUnmark(tile) {
  const before = labels.of(tile);
  mark(tile, before === teaching.active ? null : teaching.active);
  return () => labels.mark(tile, before);
}

/** A mark on the slide brings the taught classes back in place of another overlay, but not if they were hidden. */
async function mark(tile, name) {
  await labels.mark(tile, name);
  if (labels.canClassify && !painter.showsTaught && currentPlace().overlay) painter.choose("taught");
}

function chooseSoon(tile) {
  let before = null;
  const timer = setTimeout(() => {
    if (currentPlace().slide !== tile.slide) return;
    before = currentPlace();
    choose(tile);
  }, DOUBLE_CLICK_MS);
  return () => {
    clearTimeout(timer);
    if (before) replace({ ...before, ...stage.view });
    return showing.finished;
  };
}

function choose({ slide, x, y }) {
  openTab("similar");
  go({ ...NO_QUERY, ...stage.view, from: slide, qx: x, qy: y, overlay: "similarity" });
}

/** The footer describes the tile under the mouse, or else the one under the crosshair. */
function describe() {
  const { point } = stage;
  if (!point) return;
  const tile = tileAt(point);
  const label = tile && labels.of(tile);
  const parts = [
    `x ${whole(Math.floor(point.x))}, y ${whole(Math.floor(point.y))}`,
    tile && painter.overlay?.describe(tile.row),
    label && `marked as ${label}`,
  ];
  setText("readout", parts.filter(Boolean).join(" · "));
}

function openTab(name) {
  for (const id of ["similar", "unsure"]) {
    byId(id).hidden = id !== name;
    byId(`${id}-tab`).ariaSelected = id === name;
  }
  unsure.offer();
}

function escape() {
  if (teaching.active !== null) teaching.activate(null);
  else if (currentPlace().from) go({ ...NO_QUERY, ...(arrived ? stage.view : {}) });
}

/** Key presses take their turn, so that one that comes while a slide or a search is on its way is not dropped. */
let turns = Promise.resolve();
const inTurn = (action) => () => (turns = turns.then(action).catch((error) => complain(error.message)));

/** A key press that acts on the slide in the middle of the view. */
const onSlide = (action) =>
  inTurn(async () => {
    await showing.finished;
    await stage.settled();
    if (!stage.slide) return;
    stage.pointAtMiddle();
    action();
  });

function listenToKeys() {
  const pan = (across, down) => onSlide(() => stage.pan(across * PAN_SHARE, down * PAN_SHARE));
  const zoom = (steps) => onSlide(() => stage.zoomBy(steps));
  const stepSlide = (by) => inTurn(() => list.step(by));
  const stepTile = (by) =>
    inTurn(async () => {
      await (unsure.isOpen ? unsure : hits).step(by);
      stage.pointAtMiddle();
    });
  const markMiddle = (name) => withTile(stage.view, (tile) => mark(tile, name));
  const markAs = (number) =>
    onSlide(() => {
      const chosen = labels.classes.find((each) => each.number === number);
      if (chosen) markMiddle(chosen.name);
    });
  const enter = onSlide(() => (teaching.active === null ? withTile(stage.view, choose) : markMiddle(teaching.active)));
  const unmark = onSlide(() => markMiddle(null));
  const change = (route) => inTurn(() => void labels.change(route));
  const digits = Object.fromEntries([1, 2, 3, 4, 5, 6, 7, 8, 9].map((digit) => [digit, markAs(digit - 1)]));
  const arrows = { ArrowLeft: pan(-1, 0), ArrowRight: pan(1, 0), ArrowUp: pan(0, -1), ArrowDown: pan(0, 1) };
  bindKeys([
    [{ "/": () => byId("filter").select() }, "/", "Filter the list; then ↓ and Enter"],
    [{ j: stepSlide(1), k: stepSlide(-1) }, "J  K", "Next slide, previous slide"],
    [arrows, "← ↑ → ↓", "Move"],
    [{ "+": zoom(1), "=": zoom(1), "-": zoom(-1) }, "+  −", "Zoom"],
    [{ 0: onSlide(() => stage.fit()) }, "0", "The whole slide"],
    [{ Enter: enter }, "Enter", "Click the tile in the middle"],
    [{ n: stepTile(1), p: stepTile(-1) }, "N  P", "Next hit, previous hit"],
    [digits, "1 to 9", "Mark the tile in the middle as that class"],
    [{ Delete: unmark, Backspace: unmark }, "Delete", "Take its label away"],
    [{ "Ctrl+z": change("undo"), "Ctrl+Shift+z": change("redo") }, "Ctrl+Z", "Undo; with Shift, redo"],
    [{ u: inTurn(() => openTab(unsure.isOpen ? "similar" : "unsure")) }, "U", "The least certain tiles, or the hits"],
    [{ o: inTurn(() => painter.toggle()) }, "O", "Hide or show the overlay"],
    [{ a: () => annotations?.toggle() }, "A", "Hide or show the annotations"],
    [{ Escape: inTurn(escape) }, "Esc", "Stop marking, or forget the chosen tile"],
  ]);
}

async function start() {
  store = await getJson("store");
  setPalette(store.palette);
  setText("store", [store.name, store.encoder].filter(Boolean).join(" · "));
  list.fill(store.ids.map((id) => [id]));
  await labels.refresh();
  painter = new Painter(stage, store, labels, () => {
    hits.cards.update();
    unsure.cards.update();
    describe();
  });
  if (store.hasAnnotations) annotations = new Annotations(stage.map);
  labels.addEventListener("change", showLabels);
  byId("exclude").addEventListener("change", ({ target }) => go({ exclude: target.value }));
  for (const id of ["similar", "unsure"]) byId(`${id}-tab`).addEventListener("click", () => openTab(id));
  listenToKeys();
  follow(show);
  list.fill(await getJson("status")); // seconds, on a large store
}

start().catch((error) => complain(error.message));
