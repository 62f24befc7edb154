// The bar at the top: the lists of processes and pools, and links to the sections.

import { choices } from "./choices.js";
import { byId, el } from "./dom.js";

/** @type {Record<string, string>} */
const LINKS = {
  account: "RSS",
  timeline: "Chart",
  moment: "Holders",
  replay: "Settings",
  trend: "Trend",
  runs: "Runs",
  process: "Recording",
};

/** A list that stays in place while its options change, so that a refresh does not close it. */
export class Switcher {
  /** @param {string} label @param {(index: number) => void} choose */
  constructor(label, choose) {
    this.list = el("select", { id: `switch-${label.toLowerCase()}` });
    this.list.addEventListener("change", () => choose(this.list.selectedIndex));
    this.element = el("label", {}, el("span", { class: "note" }, label), this.list);
  }

  /** @param {string[]} names @param {number} chosen */
  offer(names, chosen) {
    const { list } = this;
    if (names.join("\n") !== [...list.options].map((option) => option.textContent).join("\n"))
      list.replaceChildren(...names.map((name) => el("option", {}, name)));
    if (list.selectedIndex !== chosen) list.selectedIndex = chosen;
    this.element.hidden = names.length < 2;
  }
}

/** Links to the sections. The address names the one that is being read. */
export class Sections {
  element = el("nav", { "aria-label": "Sections" });
  /** Where the page was last scrolled to by us, and not by the reader. */
  placedAt = 0;

  constructor() {
    history.scrollRestoration = "manual";
    addEventListener("scroll", () => {
      if (scrollY === this.placedAt) return;
      this.placedAt = Number.NaN;
      const begun = [...document.querySelectorAll("section")].filter(
        (section) => section.getBoundingClientRect().top < innerHeight / 3,
      );
      choices.set({ section: scrollY > 0 && begun.length > 1 ? begun[begun.length - 1].id : null });
    });
  }

  /** Links to the sections that the page has, in their order. */
  update() {
    const links = [...document.querySelectorAll("section")].flatMap(({ id, dataset }) => {
      const link = el("a", { href: `#${id}` }, dataset.link ?? LINKS[id]);
      link.addEventListener("click", (event) => {
        event.preventDefault();
        choices.set({ section: id });
        this.goToChosen();
      });
      return link.text ? [link] : [];
    });
    // A refresh leaves the links in place, and so the focus among them.
    if (links.map((link) => link.text).join("") !== this.element.textContent)
      this.element.replaceChildren(...links);
  }

  goToChosen() {
    const section = document.getElementById(choices.get("section") ?? "");
    const top = section ? section.offsetTop - byId("bar").offsetHeight - 8 : 0;
    scrollTo({ top });
    this.placedAt = scrollY;
  }
}
