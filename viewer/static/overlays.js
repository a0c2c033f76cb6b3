// The overlays. Each one's `load(slide, place, signal)` gives `colour(row)` as R, G, B and perhaps A,
// `describe(row)`, the `legend`'s nodes, and perhaps `notes`.

import { getNumbers } from "./api.js";
import { counted, element } from "./dom.js";

const TISSUE = [0, 170, 80, 90];
// Ever lighter, and clearer at the low end, so that the tissue shows where there is nothing to point out.
const RAMP = [[20, 12, 70, 70], [40, 80, 150, 130], [25, 150, 140, 210], [120, 205, 80, 255], [255, 235, 40, 255]];
const CLASSES = [[0, 114, 178], [230, 159, 0], [0, 158, 115], [213, 60, 0], [86, 200, 233], [240, 228, 66]];
const PRIMARIES = [[255, 0, 0], [0, 255, 0], [0, 0, 255]];
const MOST_ATTENTION = 8; // times an even share, and its inverse at the other end

const css = ([red, green, blue, alpha = 255]) => `rgb(${red} ${green} ${blue} / ${alpha / 255})`;
const percent = (share) => `${(100 * share).toFixed(0)}%`;
const fetchFor = (slide, route, more, signal) =>
  getNumbers(route, { slide: slide.id, version: slide.version, ...more }, signal);

function ramp(share) {
  const at = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1);
  const low = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[low].map((value, band) => value + (at - low) * (RAMP[low + 1][band] - value));
}

function classColour(index) {
  const wave = (band) => 128 + 110 * Math.cos(index * 2.4 + band * 2.1); // hues a golden angle apart
  return CLASSES[index] ?? [0, 1, 2].map((band) => Math.round(wave(band)));
}

function swatch(colour, label) {
  return element("p", {}, element("span", { className: "swatch", style: { background: css(colour) } }), label);
}

function scale(title, ...marks) {
  const background = `linear-gradient(to right, ${RAMP.map(css).join(", ")}), #fff`;
  const ends = element("div", { className: "ends quiet" }, ...marks.map((mark) => element("span", {}, mark)));
  return [element("p", {}, title), element("div", { className: "ramp", style: { background } }), ends];
}

async function tissue(slide) {
  const legend = [swatch(TISSUE.slice(0, 3), `${counted(slide.tiles, "tile")} embedded`)];
  return { colour: () => TISSUE, describe: () => "", legend, outlined: true };
}

async function components(slide, place, signal) {
  const { values, shares } = await fetchFor(slide, "components", {}, signal);
  const keys = shares.map((share, n) => swatch(PRIMARIES[n], `Component ${n + 1}: ${percent(share)} of variance`));
  return {
    colour: (row) => [0, 1, 2].map((band) => 255 * values[3 * row + band]),
    describe: () => "",
    legend: keys,
    notes: ["A colour means the same on every slide."],
  };
}

async function similarity(slide, { from, qx, qy }, signal) {
  const { values, low, high } = await fetchFor(slide, "similarity", { origin: from, x: qx, y: qy }, signal);
  return {
    colour: (row) => ramp((values[row] - low) / (high - low)),
    describe: (row) => `cosine ${values[row].toFixed(3)}`,
    legend: scale("Cosine to the chosen tile", `≤ ${low.toFixed(3)}`, `${high}`),
  };
}

const classes = (model, number) => async (slide, place, signal) => {
  const { values, columns, notes } = await fetchFor(slide, "model", { number }, signal);
  const of = (row) => values.subarray(row * columns, (row + 1) * columns);
  const best = (row) => of(row).indexOf(Math.max(...of(row)));
  return {
    colour: (row) => classColour(best(row)),
    describe: (row) => `${model.columns[best(row)]} ${percent(of(row)[best(row)])}`,
    legend: model.columns.map((name, index) => swatch(classColour(index), name)),
    notes,
  };
};

const probability = (model, number, column) => async (slide, place, signal) => {
  const { values, columns, notes } = await fetchFor(slide, "model", { number }, signal);
  return {
    colour: (row) => ramp(values[row * columns + column]),
    describe: (row) => `${model.columns[column]} ${percent(values[row * columns + column])}`,
    legend: scale(`Probability of ${model.columns[column]}`, "0", "0.5", "1"),
    notes,
  };
};

const attention = (model, number, column) => async (slide, place, signal) => {
  const { values, columns, notes } = await fetchFor(slide, "model", { number }, signal);
  const times = (row) => values[row * columns + column] * slide.tiles;
  return {
    colour: (row) => ramp(0.5 + Math.log(times(row)) / Math.log(MOST_ATTENTION) / 2),
    describe: (row) => `${times(row).toPrecision(2)}× an even share`,
    legend: scale("Attention, against an even share", `≤ 1/${MOST_ATTENTION}`, "1", `≥ ${MOST_ATTENTION}×`),
    notes,
  };
};

/** A Map from the key in the address to {label, group, load}. */
export function listOverlays(models) {
  const overlays = new Map([
    ["tissue", { label: "Tissue", load: tissue }],
    ["components", { label: "Main components", load: components }],
    ["similarity", { label: "Similarity", load: similarity }],
  ]);
  models.forEach((model, number) => {
    const add = (key, label, load) => overlays.set(key, { label, load, group: model.name });
    if (model.task === "linear") add(`model${number}`, "Classes", classes(model, number));
    model.columns.forEach((name, column) => {
      const [kind, load] = model.task === "linear" ? ["Probability", probability] : ["Attention", attention];
      const label = model.columns.length > 1 ? `${kind}: ${name}` : kind;
      add(`model${number}.${column}`, label, load(model, number, column));
    });
  });
  return overlays;
}
