// A group of links to places, most of them cards with a tile's picture. Below each picture are buttons that label it.

import { getPictures } from "./api.js";
import { classColour, css, inkOn } from "./colours.js";
import { element } from "./dom.js";
import { currentPlace, go, link, NO_VIEW } from "./place.js";

export class Cards {
  #links = new Map(); // from each anchor to the changes of place that it stands for
  #buttons = new Map(); // from each row of buttons to its tile

  constructor(labels) {
    this.labels = labels;
    labels.addEventListener("change", () => this.#buttons.forEach((tile, row) => this.#drawButtons(row, tile)));
  }

  clear() {
    this.#links.clear();
    this.#buttons.clear();
  }

  /** `tile` has slide, version, x and y, and perhaps its patient. A patch has a path, and no place to go to. */
  card(tile, signal, ...captions) {
    const { slide, version, x, y, patient, path } = tile;
    const picture = element("div", { className: "picture" }, path ? "A patch" : "");
    const card = element("div", { className: "hit", title: [path ?? slide, patient].filter(Boolean).join("\n") });
    if (path) {
      card.append(picture, ...captions);
      return card;
    }
    getPictures("thumbnail", { slide, version, x, y }, signal, (bitmap) => {
      const canvas = element("canvas", { width: bitmap.width, height: bitmap.height });
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
      picture.replaceChildren(canvas);
    }).catch((error) => Object.assign(picture, { textContent: "Its file cannot be shown", title: error.message }));
    const buttons = element("div", { className: "chips" });
    this.#buttons.set(buttons, tile);
    this.#drawButtons(buttons, tile);
    card.append(this.anchor({ ...NO_VIEW, slide, hx: x, hy: y }, picture, ...captions), buttons);
    return card;
  }

  anchor(changes, ...children) {
    const anchor = element("a", { href: link(changes) }, ...children);
    anchor.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for a new tab or window
      event.preventDefault();
      go(changes);
    });
    this.#links.set(anchor, changes);
    return anchor;
  }

  /** Mark the link to the present place. Links carry the rest of the place, such as the overlay, so they follow it. */
  update() {
    const { slide, hx, hy } = currentPlace();
    for (const [anchor, to] of this.#links) {
      anchor.href = link(to);
      anchor.ariaCurrent = to.slide === slide && to.hx === hx && to.hy === hy;
    }
  }

  /** Follow the link in `parent` that is `by` places from the present one. */
  step(parent, by) {
    const anchors = [...parent.querySelectorAll("a")];
    const next = anchors[anchors.findIndex((anchor) => anchor.ariaCurrent === "true") + by];
    next?.scrollIntoView({ block: "nearest" });
    next?.click();
  }

  /** The buttons stay the same nodes for as long as the classes do, so that no click on them is lost. */
  #drawButtons(row, tile) {
    const { labels } = this;
    const classes = JSON.stringify(labels.classes.map(({ name, number }) => [name, number]));
    if (row.dataset.classes !== classes) {
      row.dataset.classes = classes;
      row.replaceChildren(...labels.classes.map((each) => chip(each, () => labels.toggle(tile, each.name))));
    }
    const label = labels.of(tile);
    labels.classes.forEach(({ name }, index) => (row.children[index].ariaPressed = name === label));
  }
}

/** A small button in a class's colour, with its number. */
function chip({ name, number }, onclick) {
  const title = `Mark as ${name}`;
  const button = element("button", { className: "chip", title, ariaLabel: title, onclick }, `${number + 1}`);
  button.style.setProperty("--class", css(classColour(number)));
  button.style.setProperty("--ink", inkOn(classColour(number)));
  return button;
}
