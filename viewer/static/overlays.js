// The overlays. Each one's `load(slide, place, signal)` gives `colour(row)`, `describe(row)`, the `legend`'s nodes,
// and perhaps `notes`.

import { getNumbers } from "./api.js";
import { classColour, CLEAR, ramp, scale, swatch } from "./colours.js";
import { counted, element, percent } from "./dom.js";

const TISSUE = [0, 170, 80, 90];
const PRIMARIES = [[255, 0, 0], [0, 255, 0], [0, 0, 255]];
const MOST_ATTENTION = 8; // times an even share, and its inverse at the other end
const NO_QUALITY = "These features were stored without tile quality, by an import or by an earlier version.";

const rounded = (number) => `${+number.toPrecision(3)}`;

/** An overlay that paints nothing, and says why. */
const blank = (note) => ({ colour: () => CLEAR, describe: () => "", legend: [], notes: [note] });

/** From a tile's row to its value in one column. */
const columnOf = ({ values, columns }, column) => (row) => values[row * columns + column];

/** Each tile in the colour of its highest column. The legend gives each class's share of the tiles. */
function classMap({ values, columns, notes }, names, numberOf = (column) => column, written = percent) {
  const best = new Int16Array(values.length / columns).fill(-1);
  const counts = names.map(() => 0);
  for (let row = 0; row < best.length; row++) {
    let highest = -Infinity;
    for (let column = 0; column < columns; column++) {
      if (values[row * columns + column] > highest) {
        highest = values[row * columns + column];
        best[row] = column;
      }
    }
    if (best[row] >= 0) counts[best[row]] += 1;
  }
  const colours = names.map((_, column) => classColour(numberOf(column)));
  const share = (column) => element("span", { className: "quiet" }, ` ${percent(counts[column] / best.length)}`);
  return {
    colour: (row) => colours[best[row]] ?? CLEAR,
    describe: (row) => (best[row] < 0 ? "" : `${names[best[row]]} ${written(values[row * columns + best[row]])}`),
    legend: names.map((name, column) => swatch(colours[column], name, share(column))),
    notes,
  };
}

function probabilityMap(numbers, column, name) {
  const probability = columnOf(numbers, column);
  return {
    colour: (row) => ramp(probability(row)),
    describe: (row) => `${name} ${percent(probability(row))}`,
    legend: scale(`Probability of ${name}`, "0", "0.5", "1"),
    notes: numbers.notes,
  };
}

function attentionMap(numbers, column, tiles) {
  const attention = columnOf(numbers, column);
  const times = (row) => attention(row) * tiles;
  return {
    colour: (row) => ramp(0.5 + Math.log(times(row)) / Math.log(MOST_ATTENTION) / 2),
    describe: (row) => `${times(row).toPrecision(2)}× an even share`,
    legend: scale("Attention, against an even share", `≤ 1/${MOST_ATTENTION}`, "1", `≥ ${MOST_ATTENTION}×`),
    notes: numbers.notes,
  };
}

/** A column of a layer. Unless the layer states its limits, the scale is the range on this slide. */
function scoreMap(numbers, name) {
  const column = numbers.names.indexOf(name);
  const score = columnOf(numbers, column);
  const rows = column < 0 ? 0 : numbers.values.length / numbers.columns;
  const finite = Float32Array.from({ length: rows }, (_, row) => score(row)).filter(Number.isFinite).sort();
  if (!finite.length) return blank(`The layer has no ${name} for this slide.`);
  const [low, high] = numbers.limits ?? [finite[0], finite.at(-1)];
  return {
    colour: (row) => ramp((score(row) - low) / (high - low || 1)),
    describe: (row) => (Number.isNaN(score(row)) ? "" : `${name} ${rounded(score(row))}`),
    legend: scale(name, rounded(low), rounded(high)),
    notes: numbers.limits ? [] : ["The scale is the range on this slide."],
  };
}

async function tissue(slide) {
  const legend = [swatch(TISSUE.slice(0, 3), `${counted(slide.tiles, "tile")} embedded`)];
  return { colour: () => TISSUE, describe: () => "", legend, outlined: true };
}

async function components(slide, place, signal) {
  const { values, shares } = await getNumbers("components", slide, {}, signal);
  const of = (row) => [...values.subarray(3 * row, 3 * row + 3)];
  return {
    colour: (row) => of(row).map((value) => 255 * value),
    describe: (row) => `components ${of(row).map((value) => value.toFixed(2)).join(", ")}`,
    legend: shares.map((share, n) => swatch(PRIMARIES[n], `Component ${n + 1}: ${percent(share)} of variance`)),
    notes: ["A colour means the same on every slide."],
  };
}

async function similarity(slide, { from, qx, qy }, signal) {
  const { values, low, high } = await getNumbers("similarity", slide, { origin: from, x: qx, y: qy }, signal);
  return {
    colour: (row) => ramp((values[row] - low) / (high - low)),
    describe: (row) => `cosine ${values[row].toFixed(3)}`,
    legend: scale("Cosine to the chosen tile", `≤ ${low.toFixed(3)}`, `${high}`),
  };
}

/** The scale runs from 1 down to 0, so that it is the poor tiles that stand out. */
const quality = (column, name, best, worst) => async (slide, place, signal) => {
  const numbers = await getNumbers("quality", slide, {}, signal);
  if (!numbers.columns) return blank(NO_QUALITY);
  const score = columnOf(numbers, column);
  return {
    colour: (row) => ramp(1 - score(row)),
    describe: (row) => `${name.toLowerCase()} ${score(row).toFixed(2)}`,
    legend: scale(name, `1, ${best}`, "0.5", `0, ${worst}`),
  };
};

function taughtOverlays(labels) {
  const taught = (paint) => async (slide, place, signal) => {
    if (!labels.canClassify) return blank("Mark at least one tile of each of two classes.");
    const numbers = await getNumbers("taught", slide, {}, signal);
    const examples = counted(labels.labels.length, "example");
    return paint({ ...numbers, notes: [`Learnt from ${examples}. Every tile gets one of these classes.`] });
  };
  const classes = (numbers) => classMap(numbers, numbers.classes, (n) => labels.numberOf(numbers.classes[n]));
  const probability = (name) => (numbers) => probabilityMap(numbers, numbers.classes.indexOf(name), name);
  const group = "Taught by clicking";
  return [
    { key: "taught", label: "Classes", group, load: taught(classes) },
    ...labels.taught.map(({ name }) => ({
      key: `taught:${name}`,
      label: `Probability: ${name}`,
      group,
      load: taught(probability(name)),
    })),
  ];
}

/** The key is NAME@ID, then :COLUMN. Only what follows the name counts, since that depends on the other runs. */
function overlayOf({ name, id }, column, label, load) {
  const ending = `@${id}${column === null ? "" : `:${column}`}`;
  return { key: name + ending, ending, label, group: name, load };
}

function modelOverlays(model) {
  const painted = (paint) => async (slide, place, signal) =>
    paint(await getNumbers("model", slide, { name: model.name }, signal), slide);
  const isProbe = model.task === "linear";
  const overlays = model.columns.map((name, column) => {
    const kind = isProbe ? "Probability" : "Attention";
    const paint = (numbers, slide) =>
      isProbe ? probabilityMap(numbers, column, name) : attentionMap(numbers, column, slide.tiles);
    return overlayOf(model, name, model.columns.length > 1 ? `${kind}: ${name}` : kind, painted(paint));
  });
  if (isProbe) overlays.unshift(overlayOf(model, null, "Classes", painted((each) => classMap(each, model.columns))));
  return overlays;
}

function layerOverlays(layer) {
  const painted = (paint) => async (slide, place, signal) => {
    const numbers = await getNumbers("layer", slide, { name: layer.name }, signal);
    return numbers.columns ? paint(numbers) : blank("The layer has no scores for this slide.");
  };
  const known = [...layer.columns]; // a class keeps its colour on a slide that has other classes
  const classes = (numbers) => {
    known.push(...numbers.names.filter((name) => !known.includes(name)));
    return classMap(numbers, numbers.names, (column) => known.indexOf(numbers.names[column]), rounded);
  };
  const overlays = layer.columns.map((name) => overlayOf(layer, name, name, painted((each) => scoreMap(each, name))));
  if (layer.isClasses) overlays.unshift(overlayOf(layer, null, "Classes", painted(classes)));
  return overlays;
}

/** Every overlay, with its `key` in the address, its `label`, perhaps its `group`, and `load`. */
export function listOverlays({ models, layers }, labels) {
  return [
    { key: "tissue", label: "Tissue", load: tissue },
    { key: "components", label: "Main components", load: components },
    { key: "similarity", label: "Similarity", load: similarity },
    { key: "focus", label: "Focus", group: "Tile quality", load: quality(1, "Focus", "sharp", "blurred") },
    { key: "share", label: "Tissue share", group: "Tile quality", load: quality(0, "Tissue share", "full", "glass") },
    ...taughtOverlays(labels),
    ...models.flatMap(modelOverlays),
    ...layers.flatMap(layerOverlays),
  ];
}
