// The panel in which the user names classes, chooses the one that clicks give, and downloads or loads the labels.

import { post } from "./api.js";
import { classColour, css, inkOn, swatch } from "./colours.js";
import { byId, counted, element, line, paragraphs, whole } from "./dom.js";

export class TeachingPanel {
  /** The class that a click on the slide gives. With null, a click searches. */
  active = null;
  #drawn = null; // the classes that have rows

  constructor(labels) {
    this.labels = labels;
    labels.addEventListener("change", () => this.#draw());
    labels.addEventListener("problem", () => this.#showProblem());
    byId("add-class").addEventListener("click", () => this.#add());
    // Only the first fit's speed depends on this, and the next request reports a server that has gone.
    byId("class-name").addEventListener("focus", () => post("prepare-teaching").catch(() => {}), { once: true });
    byId("class-name").addEventListener("keydown", ({ key, isComposing }) => {
      if (isComposing) return; // Enter also ends the typing of a Chinese or Japanese word
      if (key === "Enter") this.#add();
      if (key === "Escape") byId("map").focus();
    });
    for (const step of ["undo", "redo"]) byId(step).addEventListener("click", () => labels.change(step));
    byId("load").addEventListener("click", () => byId("table").click());
    byId("table").addEventListener("change", ({ target }) => {
      const [file] = target.files;
      target.value = ""; // so that the same file can be chosen again
      if (file) this.#load(file, false);
    });
  }

  activate(name) {
    this.active = name;
    this.#draw();
    byId("classes").querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
  }

  async #add() {
    const box = byId("class-name");
    const name = box.value;
    box.value = "";
    const before = new Set(this.labels.classes.map((each) => each.name));
    const state = await this.labels.change("add-class", { name });
    if (!state) {
      box.value ||= name;
      return;
    }
    this.activate(state.classes.findLast((each) => !before.has(each.name))?.name ?? null);
  }

  async #rename(old) {
    const name = prompt("The class's new name:", old);
    if (name === null || name === old) return;
    const number = this.labels.numberOf(old);
    const wasActive = old === this.active;
    const state = await this.labels.change("rename-class", { old, new: name });
    if (state && wasActive) this.activate(state.classes.find((each) => each.number === number).name);
  }

  #remove(name) {
    const { tiles, saved } = this.labels.classes.find((each) => each.name === name);
    const unseen = saved > tiles ? `, including ${whole(saved - tiles)} not in use here` : "";
    if (!saved || confirm(`Remove “${name}” and its ${counted(saved, "label")}${unseen}? Undo brings them back.`)) {
      this.labels.change("remove-class", { name, saved });
    }
  }

  async #load(file, replace) {
    const state = await this.labels.change("table", { name: file.name, replace }, file);
    if (!state) return;
    const { notes, conflicts } = state.loaded;
    paragraphs(byId("loaded"), notes);
    if (!conflicts) return;
    const kept = element("p", {}, `The table disagrees on ${counted(conflicts, "tile")}, where your labels were kept.`);
    const button = element("button", { onclick: () => this.#load(file, true) }, "Use the table's labels there");
    byId("loaded").append(kept, button);
  }

  #draw() {
    const { classes, labels, notes, canUndo, canRedo, file, revision } = this.labels;
    if (!classes.some(({ name }) => name === this.active)) this.active = null;
    const drawn = JSON.stringify(classes.map(({ name, number }) => [name, number]));
    if (drawn !== this.#drawn) byId("classes").replaceChildren(...classes.map((each) => this.#row(each)));
    this.#drawn = drawn;
    classes.forEach(({ name, tiles }, index) => {
      const button = byId("classes").children[index].firstChild;
      button.ariaPressed = name === this.active;
      button.lastChild.textContent = whole(tiles);
    });

    if (byId("loaded").dataset.revision !== `${revision}`) byId("loaded").replaceChildren();
    byId("loaded").dataset.revision = revision;
    paragraphs(byId("teaching-notes"), [...this.#advice(), ...notes]);
    byId("undo").disabled = !canUndo;
    byId("redo").disabled = !canRedo;
    byId("download").hidden = !labels.length && !notes.length;
    byId("saved").textContent = labels.length ? `${whole(labels.length)} saved` : "";
    byId("saved").title = `Your labels are kept in ${file}`;
    byId("marking").hidden = this.active === null;
    if (this.active !== null) {
      const colour = classColour(this.labels.numberOf(this.active));
      const stop = element("span", { className: "quiet" }, "Esc stops");
      byId("marking").replaceChildren(swatch(colour, `Clicks mark tiles as ${this.active}`), stop);
    }
  }

  /** What to do next, until the labels are enough for `probe linear`. */
  #advice() {
    const { classes, labels, canClassify } = this.labels;
    if (classes.length < 2) return ["Name two or more classes, and click examples. A classifier then paints the rest."];
    if (!canClassify) return ["Choose a class above, and click tiles of it. Each class needs at least one."];
    const hasOneSlide = labels.every(([slide]) => slide === labels[0][0]);
    return hasOneSlide ? ["All examples are from one slide. Add some from other patients before you trust it."] : [];
  }

  #row({ name, number }) {
    const colour = classColour(number);
    const style = { background: css(colour), color: inkOn(colour) };
    const choose = element(
      "button",
      { className: "choose", title: name, onclick: () => this.activate(name === this.active ? null : name) },
      element("span", { className: "number", style }, `${number + 1}`),
      line(name),
      element("span", { className: "quiet" }),
    );
    const small = (symbol, title, onclick) => element("button", { title, ariaLabel: title, onclick }, symbol);
    const rename = small("✎", `Rename ${name}`, () => this.#rename(name));
    const remove = small("×", `Remove ${name}`, () => this.#remove(name));
    return element("div", { className: "class" }, choose, rename, remove);
  }

  #showProblem() {
    byId("teaching-problem").textContent = this.labels.problem;
    if (this.labels.problem) byId("teaching-problem").scrollIntoView({ block: "nearest" });
  }
}
