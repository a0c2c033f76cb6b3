// What the taught classifier finds in the whole archive: the least certain tiles, and the slides' shares of a class.
// The server reads on only while it is asked, so nothing is asked unless the user is looking at one of the two.

import { getJson, Latest } from "./api.js";
import { Cards } from "./cards.js";
import { byId, element, line, paragraphs, percent } from "./dom.js";

const PATIENCE_MS = 5000; // after this, the least certain tiles of the slides read so far are offered
const PAUSE_MS = 400; // after a click, so that the open slide is painted first

const pause = () => new Promise((resolve) => setTimeout(resolve, PAUSE_MS));

/** The tab of the least certain tiles. They stay in place while they are being labelled. */
export class UnsureTiles {
  #tiles = [];
  #asking = new Latest((message) => this.#say([message]));

  constructor(labels) {
    this.labels = labels;
    this.cards = new Cards(labels);
    labels.addEventListener("change", () => this.offer());
    byId("more-unsure").addEventListener("click", () => this.#ask());
  }

  get isOpen() {
    return !byId("unsure").hidden;
  }

  /** Ask for new tiles, unless some that are on offer still lack a label. */
  offer() {
    if (this.isOpen && (!this.labels.canClassify || this.#tiles.every((tile) => this.labels.of(tile)))) this.#ask();
  }

  /** Go to the tile `by` places from the present one, as soon as there are tiles. */
  async step(by) {
    await this.#asking.finished;
    this.cards.step(byId("unsure-tiles"), by);
  }

  #ask() {
    this.#tiles = [];
    this.cards.clear();
    byId("unsure-tiles").replaceChildren();
    byId("more-unsure").hidden = true;
    this.#asking.run(async (signal) => {
      if (!this.labels.canClassify) {
        this.#say(["Once two classes have examples, the tiles that are hardest to tell apart appear here."]);
        return;
      }
      const until = performance.now() + PATIENCE_MS;
      let found = { progress: 0 };
      while (found.progress < 1 && (performance.now() < until || !found.tiles?.length)) {
        this.#say([`Reading the archive: ${percent(found.progress)}`]);
        found = await getJson("survey", {}, signal);
      }
      this.#show(found, signal);
    });
  }

  #show({ tiles, progress, notes }, signal) {
    const among = progress < 1 ? `a random ${percent(Math.max(progress, 0.01))} of the slides` : "the whole archive";
    this.#say([tiles.length ? `From ${among}. Their labels teach the most.` : "Every tile has a label.", ...notes]);
    this.#tiles = tiles;
    for (const tile of tiles) {
      const rivals = line(`${tile.rivals.map((name) => this.labels.numberOf(name) + 1).join(" or ")}?`, "quiet");
      rivals.title = `${tile.rivals.join(" or ")}?`;
      byId("unsure-tiles").append(this.cards.card(tile, signal, line(tile.slide), rivals));
    }
    byId("more-unsure").hidden = !tiles.length;
    this.cards.update();
  }

  #say(notes) {
    paragraphs(byId("unsure-notes"), notes);
  }
}

/** The menu that puts the list of slides in order of a class's share. The order follows the labels. */
export class Ranking {
  #menu = byId("order");
  #asking = new Latest((message) => this.#say([message]));

  constructor(labels, list) {
    this.labels = labels;
    this.list = list;
    labels.addEventListener("change", () => {
      this.#listClasses();
      this.#rank(pause);
    });
    this.#menu.addEventListener("change", () => {
      list.rank(null);
      this.#rank();
    });
  }

  #listClasses() {
    const chosen = this.#menu.value;
    const option = (value, text) => element("option", { value, selected: value === chosen }, text);
    const classes = this.labels.canClassify ? this.labels.taught : [];
    const options = classes.map(({ name }) => option(name, `By share of ${name}`));
    this.#menu.replaceChildren(option("", "By name"), ...options);
    this.#menu.hidden = !classes.length;
  }

  #rank(wait = () => {}) {
    const ranked = this.#menu.value;
    this.#say([]);
    this.#asking.run(async (signal) => {
      if (!ranked) {
        this.list.rank(null);
        return;
      }
      let found = { progress: 0 };
      this.#say(["Ranking…"]);
      await wait();
      while (found.progress < 1) {
        found = await getJson("survey", { ranked }, signal);
        this.list.rank(new Map(found.shares), found.progress === 1);
        this.#say(found.progress < 1 ? [`Ranking: ${percent(found.progress)} of the slides read`] : found.notes);
      }
    });
  }

  #say(notes) {
    paragraphs(byId("ranking"), notes);
  }
}
