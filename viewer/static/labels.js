// The classes and labels that the server has saved. The page shows a label only once it is on the disk.

import { getJson, post } from "./api.js";

const keyOf = ({ slide, x, y }) => JSON.stringify([slide, x, y]);

/** Fires "change" when the state is new, and "problem" when `problem` is. */
export class Labels extends EventTarget {
  classes = []; // each with its name, its number, and its counts of labels: in use (`tiles`) and `saved`
  labels = []; // each as [slide, x, y, class]
  revision = null;
  problem = "";
  #byTile = new Map();
  #queue = Promise.resolve(); // requests go one at a time, in the order of the clicks
  #unsaved = 0;

  constructor() {
    super();
    addEventListener("beforeunload", (event) => this.#unsaved && event.preventDefault());
    addEventListener("focus", () => this.refresh()); // another tab may have added labels
  }

  /** The classes that have examples. A classifier needs two. */
  get taught() {
    return this.classes.filter(({ tiles }) => tiles > 0);
  }

  get canClassify() {
    return this.taught.length >= 2;
  }

  /** The class of the tile with this slide, x and y, or null. */
  of(tile) {
    return this.#byTile.get(keyOf(tile)) ?? null;
  }

  numberOf(name) {
    return this.classes.find((each) => each.name === name)?.number ?? 0;
  }

  refresh() {
    this.#queue = this.#queue
      .then(() => getJson("teaching"))
      .then((state) => state.revision !== this.revision && this.#take(state))
      .catch((error) => this.#report(error.message));
    return this.#queue;
  }

  /** Give a tile a class, or with null take its label away. */
  mark({ slide, version, x, y }, name) {
    return this.change("label", { slide, version, x, y, name });
  }

  /** Give a tile a class, unless it has that class already, which is then taken away. */
  toggle(tile, name) {
    return this.mark(tile, this.of(tile) === name ? null : name);
  }

  /** Send a change. This resolves to the server's answer, or to null if it was refused. */
  change(route, values, body) {
    this.#unsaved += 1;
    this.#queue = this.#queue.then(async () => {
      let state = null;
      try {
        state = await post(route, values, body);
        this.#report("");
      } catch (error) {
        this.#report(`Not saved. ${error.message}`);
      }
      this.#unsaved -= 1;
      if (state) this.#take(state);
      return state;
    });
    return this.#queue;
  }

  #take({ classes, labels, revision, canUndo, canRedo, file, notes }) {
    Object.assign(this, { classes, labels, revision, canUndo, canRedo, file, notes });
    this.#byTile = new Map(labels.map(([slide, x, y, name]) => [keyOf({ slide, x, y }), name]));
    this.dispatchEvent(new Event("change"));
  }

  #report(problem) {
    this.problem = problem;
    this.dispatchEvent(new Event("problem"));
  }
}
