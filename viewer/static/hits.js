// The panel of the chosen tile and its nearest tiles and slides. Each is a link to a place.

import { getJson, getPictures, Latest } from "./api.js";
import { byId, element, paragraphs, whole } from "./dom.js";
import { link, NO_VIEW } from "./place.js";

const line = (text, className = "") => element("div", { className: `line ${className}` }, text);

export class Hits {
  #asked = null;
  #links = new Map(); // from each anchor to the changes of place that it stands for
  #search = new Latest((message) => this.#say([message]));

  show(place) {
    const { from, qx, qy, exclude } = place;
    const asked = JSON.stringify([from, qx, qy, exclude]);
    this.place = place;
    if (asked !== this.#asked) {
      this.#asked = asked;
      byId("hint").hidden = Boolean(from);
      byId("search").hidden = !from;
      byId("exclude").value = exclude ?? "";
      this.#links.clear();
      for (const id of ["query", "hits", "like-slides"]) byId(id).replaceChildren();
      this.#search.run((signal) => from && this.#ask({ slide: from, x: qx, y: qy }, exclude, signal));
    }
    this.#mark();
  }

  /** Follow the hit `by` places from the present one. */
  step(by) {
    const anchors = [...byId("hits").querySelectorAll("a")];
    const next = anchors[anchors.findIndex((anchor) => anchor.ariaCurrent === "true") + by];
    next?.scrollIntoView({ block: "nearest" });
    next?.click();
  }

  /** Links carry the rest of the place, such as the overlay, so they follow it. */
  relink() {
    for (const [anchor, changes] of this.#links) anchor.href = link(changes);
  }

  async #ask(query, exclude, signal) {
    const where = line(`x ${whole(query.x)}, y ${whole(query.y)}`, "quiet");
    const caption = element("div", {}, line("Chosen tile", "quiet"), line(query.slide), where);
    byId("query").append(this.#card(query, signal, caption));
    this.#say(["Searching…"]);
    const { tiles, slides, notes } = await getJson("search", { ...query, exclude }, signal);
    signal.throwIfAborted();
    this.#say(tiles.length || notes.length ? notes : ["There are no other tiles there."]);
    const captions = (hit) => [line(hit.path ?? hit.slide), line(hit.score.toFixed(3), "quiet")];
    byId("hits").append(...tiles.map((hit) => this.#card(hit, signal, ...captions(hit))));
    const rows = slides.map(({ slide, score }) =>
      this.#anchor({ ...NO_VIEW, slide }, {}, line(slide), element("span", { className: "quiet" }, score.toFixed(3))),
    );
    if (rows.length) byId("like-slides").append(element("h3", {}, "Slides like its slide, as a whole"), ...rows);
    this.#mark();
  }

  #card({ slide, version, x, y, patient, path }, signal, ...captions) {
    const picture = element("div", { className: "picture" }, path ? "A patch" : "");
    const properties = { className: "hit", title: [path ?? slide, patient].filter(Boolean).join("\n") };
    if (path) return element("div", properties, picture, ...captions);
    getPictures("thumbnail", { slide, version, x, y }, signal, (bitmap) => {
      const canvas = element("canvas", { width: bitmap.width, height: bitmap.height });
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
      picture.replaceChildren(canvas);
    }).catch((error) => Object.assign(picture, { textContent: "Its file cannot be shown", title: error.message }));
    return this.#anchor({ ...NO_VIEW, slide, hx: x, hy: y }, properties, picture, ...captions);
  }

  #anchor(changes, properties, ...children) {
    const anchor = element("a", { ...properties, href: link(changes) }, ...children);
    this.#links.set(anchor, changes);
    return anchor;
  }

  #mark() {
    const { slide, hx, hy } = this.place;
    for (const [anchor, to] of this.#links) anchor.ariaCurrent = to.slide === slide && to.hx === hx && to.hy === hy;
    this.relink();
  }

  #say(notes) {
    paragraphs(byId("search-notes"), notes);
  }
}
