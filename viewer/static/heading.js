// What stands above the slide: its name and size, its labels, and what the models say of it.

import { getJson, Latest } from "./api.js";
import { byId, counted, element, setText, whole } from "./dom.js";

const predicting = new Latest((message) => byId("verdicts").append(verdict("No prediction", message)));

function verdict(source, text, remark = "", notes = []) {
  const title = [`${source}: ${text}${remark}`, ...notes].join("\n");
  const quiet = (words) => element("span", { className: "quiet" }, words);
  return element("p", { className: "line", title }, quiet(`${source}: `), text, quiet(remark));
}

/** Name the slide that is being opened, or with null none. */
export function showName(name) {
  predicting.run();
  setText("name", name ?? "");
  setText("facts", "");
  document.title = name ? `${name} · Slidewise` : "Slidewise";
  byId("verdicts").replaceChildren();
}

export function showFacts(slide, hasModels) {
  const facts = [
    slide.patient,
    slide.size && `${slide.size.map(whole).join(" × ")} px`,
    slide.mpp && `${[...new Set(slide.mpp.map((mpp) => +mpp.toPrecision(3)))].join(" × ")} µm/px`,
    slide.tile && counted(slide.tiles, "tile"),
  ];
  setText("facts", facts.filter(Boolean).join(" · "));
  const labels = Object.entries(slide.labels).map(([column, text]) => verdict(column, text));
  byId("verdicts").replaceChildren(...labels);
  byId("verdicts").hidden = !labels.length && !hasModels;
  if (!hasModels || !slide.tile) return;
  predicting.run(async (signal) => {
    const predictions = await getJson("predictions", { slide: slide.id, version: slide.version }, signal);
    for (const { model, prediction, trained, notes } of predictions) {
      byId("verdicts").append(verdict(`${model} predicts`, prediction, trained ? " (trained on this slide)" : "", notes));
    }
  });
}
