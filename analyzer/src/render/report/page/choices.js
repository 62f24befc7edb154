// What the reader has chosen. It outlasts a redrawn page.
//
// Most of it is kept in the address, so that a view can be reloaded or sent to someone:
//
//     #process=rank-3.pscope&pool=gpu:0&zoom=1200..1800&at=oom:1&search=adam&section=moment

import { el } from "./dom.js";

/** Browsers refuse to change the address much more often than this. */
const ADDRESS_REST_MS = 400;

class Choices {
  values = new URLSearchParams();
  /** The process and the pool that are shown. Every other choice is about them.
   * @type {Record<string, string>} */
  subject = {};
  /** Choices too small for the address, such as what is unfolded. @type {Map<string, string>} */
  small = new Map();
  writtenAt = -Infinity;
  timer = 0;

  /** Takes the choices from the address. A bare word, as in `#trend`, names a section. */
  read() {
    clearTimeout(this.timer);
    const text = location.hash.slice(1);
    this.values = new URLSearchParams(/^\w+$/.test(text) ? `section=${text}` : text);
  }

  /** @param {string} name */
  get(name) {
    return this.values.get(name);
  }

  /** @param {Record<string, string | null>} changes Null takes a choice back. */
  set(changes, isNewPage = false) {
    if (Object.entries(changes).every(([name, value]) => this.get(name) === value)) return;
    if (isNewPage) this.write();
    for (const [name, value] of Object.entries({ ...this.subject, ...changes })) {
      if (value === null) this.values.delete(name);
      else this.values.set(name, value);
    }
    clearTimeout(this.timer);
    const wait = this.writtenAt + ADDRESS_REST_MS - performance.now();
    if (isNewPage || wait <= 0) this.write(isNewPage);
    else this.timer = setTimeout(() => this.write(), wait);
  }

  write(isNewPage = false) {
    this.writtenAt = performance.now();
    const address = new URL(location.href);
    address.hash = `${this.values}`.replaceAll("%3A", ":");
    history[isNewPage ? "pushState" : "replaceState"](null, "", address);
  }
}

export const choices = new Choices();

/** A heading that unfolds, and stays unfolded when the page is drawn again.
 * @param {string} key @param {(Node | string)[]} heading @param {() => (Node | string)[]} content */
export function fold(key, heading, content) {
  const details = el("details", {}, el("summary", {}, ...heading));
  const fill = () => {
    if (details.open && details.children.length === 1) details.append(...content());
  };
  details.open = choices.small.has(key);
  fill();
  details.addEventListener("toggle", () => {
    if (details.open) choices.small.set(key, "open");
    else choices.small.delete(key);
    fill();
  });
  return details;
}

/** Runs `redraw`, and then puts back the focus, the text being typed and each table's scroll.
 * @param {HTMLElement} within @param {() => void} redraw */
export function keepingPlace(within, redraw) {
  /** Gives a function that finds the element's successor. @param {Element} element */
  const finder = (element) => {
    const { id } = element.closest("[id]") ?? within;
    const peers = () => [...document.querySelectorAll(`#${id} ${element.tagName}`)];
    const index = peers().indexOf(element);
    return () => (index < 0 ? document.getElementById(id) : peers()[index]);
  };
  const scrolled = [...within.querySelectorAll(".scroll, pre")]
    .filter((element) => element.scrollTop || element.scrollLeft)
    .map((own) => ({ find: finder(own), top: own.scrollTop, left: own.scrollLeft }));
  const [focused, top] = [document.activeElement, scrollY];
  const findFocused = focused && within.contains(focused) ? finder(focused) : null;
  redraw();
  for (const { find, ...place } of scrolled) find()?.scrollTo(place);
  const next = findFocused?.();
  if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  if (next instanceof HTMLInputElement && focused instanceof HTMLInputElement) {
    next.value = focused.value;
    next.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  }
  scrollTo({ top });
}
