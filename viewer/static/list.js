// The list of slides. Only the rows in sight exist, so its length does not matter.

import { byId, counted, element, whole } from "./dom.js";

const ROW_PX = 44;
const STATUSES = ["done", "empty", "failed", "pending"];

export class SlideList {
  #all = [];
  #shown = [];
  #open = null;
  #active = -1; // the row that the keyboard is on

  constructor(onOpen) {
    this.onOpen = onOpen;
    [this.box, this.filter, this.status] = ["list", "filter", "status"].map(byId);
    this.box.addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(this.box);
    for (const control of [this.filter, this.status]) {
      control.addEventListener("input", () => {
        this.box.scrollTop = 0;
        this.#narrow();
      });
    }
    this.box.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      if (row) this.#choose(row.ariaPosInSet - 1);
    });
    for (const control of [this.box, this.filter]) control.addEventListener("keydown", (event) => this.#key(event));
  }

  /** Each row is [id, status, tiles, patient, note]; all but the id may be missing while they are being read. */
  fill(rows) {
    this.#all = rows.map(([id, status, tiles, patient, note]) => {
      const state = status === "done" ? counted(tiles, "tile") : (status ?? "checking…");
      const detail = [state, patient, note].filter(Boolean).join(" · ");
      return { id, status, note, detail, text: [id, status, patient, note].join("\n").toLowerCase() };
    });
    const groups = [["", "Any status"], ...STATUSES.map((name) => [name, name]), ["doubts", "done, in doubt"]];
    const chosen = this.status.value;
    this.status.replaceChildren(
      ...groups.map(([value, label]) => {
        const count = this.#all.filter((slide) => inGroup(slide, value)).length;
        return element("option", { value, selected: value === chosen }, `${label} (${whole(count)})`);
      }),
    );
    this.#narrow();
  }

  mark(id) {
    this.#open = id;
    this.#activate(this.#shown.findIndex((slide) => slide.id === id));
  }

  /** Open the slide `by` rows from the open one. */
  step(by) {
    const next = this.#shown[this.#shown.findIndex((slide) => slide.id === this.#open) + by];
    if (next) this.onOpen(next.id);
  }

  #narrow() {
    const words = this.filter.value.toLowerCase().split(/\s+/);
    const matches = (slide) => inGroup(slide, this.status.value) && words.every((word) => slide.text.includes(word));
    this.#shown = this.#all.filter(matches);
    this.#active = this.#shown.findIndex((slide) => slide.id === this.#open);
    byId("rows").style.height = `${this.#shown.length * ROW_PX}px`;
    byId("count").textContent = counted(this.#shown.length, "slide");
    this.#draw();
  }

  #key(event) {
    const page = Math.floor(this.box.clientHeight / ROW_PX);
    const ends = event.target === this.box ? { Home: -Infinity, End: Infinity } : {};
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, ...ends }[event.key];
    if (by !== undefined) {
      this.box.focus();
      this.#activate(Math.min(Math.max(this.#active + by, 0), this.#shown.length - 1));
    } else if (event.key === "Enter" && this.#shown.length) {
      this.#choose(Math.max(this.#active, 0));
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }

  #choose(index) {
    this.onOpen(this.#shown[index].id);
    byId("map").focus();
  }

  #activate(index) {
    this.#active = index;
    const [top, { scrollTop, clientHeight }] = [index * ROW_PX, this.box];
    if (index >= 0) this.box.scrollTop = Math.max(Math.min(scrollTop, top), top + ROW_PX - clientHeight);
    this.#draw();
  }

  #draw() {
    const first = Math.floor(this.box.scrollTop / ROW_PX);
    const inSight = this.#shown.slice(first, first + Math.ceil(this.box.clientHeight / ROW_PX) + 2);
    byId("rows").replaceChildren(...inSight.map((slide, offset) => this.#row(slide, first + offset)));
    this.box.setAttribute("aria-activedescendant", `row-${this.#active}`);
  }

  #row({ id, status, detail }, index) {
    const properties = {
      id: `row-${index}`,
      className: `row ${status ?? ""} ${index === this.#active ? "active" : ""}`,
      title: `${id}\n${detail}`,
      role: "option",
      ariaSelected: id === this.#open,
      ariaPosInSet: index + 1,
      ariaSetSize: this.#shown.length,
      style: { top: `${index * ROW_PX}px`, height: `${ROW_PX}px` },
    };
    const lines = [element("div", { className: "line" }, id), element("div", { className: "line quiet" }, detail)];
    return element("div", properties, ...lines);
  }
}

function inGroup(slide, group) {
  return group === "doubts" ? slide.status === "done" && slide.note : !group || slide.status === group;
}
