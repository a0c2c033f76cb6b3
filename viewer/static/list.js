// The list of slides. Only the rows in sight exist, so its length does not matter.

import { byId, counted, element, line, percent, whole } from "./dom.js";

const ROW_PX = 44;
const STATUSES = ["done", "empty", "failed", "pending"];

/** Text as the filter compares it. Accents do not count, whether they are part of a letter or follow it. */
const plain = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/gu, "").toLowerCase();

export class SlideList {
  #all = [];
  #shown = [];
  #open = null;
  #shares = null; // of the class that the slides are ranked by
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
    // Rows are replaced while slides are being ranked, even between the two halves of a click.
    this.box.addEventListener("pointerup", ({ button, target }) => {
      const row = target.closest(".row");
      if (row && button === 0) this.#choose(row.ariaPosInSet - 1);
    });
    for (const control of [this.box, this.filter]) control.addEventListener("keydown", (event) => this.#key(event));
  }

  /** Each row is [id, status, tiles, patient, note, label]; all but the id may be missing while they are being read. */
  fill(rows) {
    this.#all = rows.map(([id, status, tiles, patient, note, label]) => {
      const state = status === "done" ? counted(tiles, "tile") : (status ?? "checking…");
      const detail = [label, state, patient, note].filter(Boolean).join(" · ");
      return { id, status, note, detail, text: plain([id, status, patient, note, label].join("\n")) };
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

  /** Order by `shares`, a Map by id, or with null by name. Until they are complete, the others keep their last. */
  rank(shares, areComplete) {
    if (shares === null && this.#shares === null) return;
    if (this.#shares === null) this.box.scrollTop = 0;
    this.#shares = shares && !areComplete ? new Map([...(this.#shares ?? []), ...shares]) : shares;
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
    const words = plain(this.filter.value).split(/\s+/);
    const matches = (slide) => inGroup(slide, this.status.value) && words.every((word) => slide.text.includes(word));
    this.#shown = this.#all.filter(matches);
    const shareOf = (slide) => this.#shares.get(slide.id) ?? -1;
    if (this.#shares) this.#shown.sort((one, other) => shareOf(other) - shareOf(one));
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
    const top = index * ROW_PX;
    const { scrollTop, clientHeight } = this.box;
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
    const row = element("div", properties, line(id), line(detail, "quiet"));
    if (this.#shares?.has(id)) row.prepend(element("span", { className: "share" }, percent(this.#shares.get(id))));
    return row;
  }
}

function inGroup(slide, group) {
  return group === "doubts" ? slide.status === "done" && slide.note : !group || slide.status === group;
}
