// The panel of the chosen tile and its nearest tiles and slides.

import { getJson, Latest } from "./api.js";
import { Cards } from "./cards.js";
import { byId, element, line, paragraphs, whole } from "./dom.js";
import { NO_VIEW } from "./place.js";

const say = (notes) => paragraphs(byId("search-notes"), notes);

export class Hits {
  #asked = null;
  #search = new Latest((message) => say([message]));

  constructor(labels) {
    this.cards = new Cards(labels);
  }

  show({ from, qx, qy, exclude }) {
    const asked = JSON.stringify([from, qx, qy, exclude]);
    if (asked !== this.#asked) {
      this.#asked = asked;
      byId("hint").hidden = Boolean(from);
      byId("search").hidden = !from;
      byId("exclude").value = exclude ?? "";
      this.cards.clear();
      for (const id of ["query", "hits", "like-slides"]) byId(id).replaceChildren();
      this.#search.run((signal) => from && this.#ask({ slide: from, x: qx, y: qy }, exclude, signal));
    }
    this.cards.update();
  }

  /** Follow the hit `by` places from the present one, as soon as there are hits. */
  async step(by) {
    await this.#search.finished;
    this.cards.step(byId("hits"), by);
  }

  async #ask(query, exclude, signal) {
    const { cards } = this;
    const where = line(`x ${whole(query.x)}, y ${whole(query.y)}`, "quiet");
    const caption = element("div", {}, line("Chosen tile", "quiet"), line(query.slide), where);
    byId("query").append(cards.card(query, signal, caption));
    say(["Searching…"]);
    const { version, tiles, slides, notes } = await getJson("search", { ...query, exclude }, signal);
    query.version = version; // so that its card cannot label a slide that has been embedded again since
    say(tiles.length || notes.length ? notes : ["There are no other tiles there."]);
    for (const hit of tiles) {
      byId("hits").append(cards.card(hit, signal, line(hit.path ?? hit.slide), line(hit.score.toFixed(3), "quiet")));
    }
    if (slides.length) byId("like-slides").append(element("h3", {}, "Slides like its slide, as a whole"));
    for (const { slide, score } of slides) {
      const cosine = element("span", { className: "quiet" }, score.toFixed(3));
      byId("like-slides").append(cards.anchor({ ...NO_VIEW, slide }, line(slide), cosine));
    }
    cards.update();
  }
}
