// The stretch of the x axis that linked charts show, and the place that they point at.

import { choices } from "./choices.js";
import { count, time } from "./format.js";

const LEAST_SPAN = 8;
/** The round steps of a clock, between those of seconds and those of days. */
const CLOCK_STEPS_US = [
  15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200,
].map((seconds) => seconds * 1e6);
const DAY_US = 86_400e6;

export class Viewport extends EventTarget {
  /** @param {Axis} axis @param {number} least @param {number} most */
  constructor(axis, least, most, title = "") {
    super();
    this.axis = axis;
    this.title = title;
    this.least = this.from = least;
    this.most = this.to = Math.max(most, least + 1);
    /** @type {number | null} */
    this.cursor = null;
    /** The moment whose holders are shown. @type {{x: number} | null} */
    this.moment = null;
  }

  get span() {
    return this.to - this.from;
  }

  get isZoomed() {
    return this.from > this.least || this.to < this.most;
  }

  /** @param {number} from @param {number} to */
  show(from, to) {
    const span = Math.min(Math.max(Math.round(to - from), LEAST_SPAN), this.most - this.least);
    const start = Math.round((from + to - span) / 2);
    this.from = Math.max(this.least, Math.min(start, this.most - span));
    this.to = this.from + span;
    this.dispatchEvent(new Event("move"));
  }

  /** Shows the stretch that the address gives under `name`, and keeps it there as it changes.
   * @param {string} name */
  keepAs(name) {
    const [from, to] = (choices.get(name) ?? "").split("..").map(Number);
    if (from < to) this.show(from, to);
    this.addEventListener("move", () => {
      choices.set({ [name]: this.isZoomed ? `${this.from}..${this.to}` : null });
    });
    return this;
  }

  /** The stretch as the server is asked for it. */
  get question() {
    return { axis: this.axis, from: this.from, to: this.to };
  }

  reset() {
    this.show(this.least, this.most);
  }

  /** @param {number} factor Below 1 to zoom in. */
  zoom(factor, around = this.from + this.span / 2) {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  /** @param {number} share Of the span. */
  pan(share) {
    const step = Math.round(this.span * share);
    this.show(this.from + step, this.to + step);
  }

  /** @param {number | null} x */
  point(x) {
    this.cursor = x === null ? null : Math.max(this.from, Math.min(x, this.to));
    this.dispatchEvent(new Event("point"));
  }

  /** @param {number} x */
  label(x, step = 1) {
    return this.axis === "time" ? time(x, step) : count(x);
  }

  /** About `wanted` round places, each with its label. @param {number} wanted */
  ticks(wanted) {
    const rough = Math.max(1, this.span / wanted);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step =
      this.axis === "time" && rough > 10e6
        ? (CLOCK_STEPS_US.find((own) => own >= rough) ?? Math.ceil(rough / DAY_US) * DAY_US)
        : power * ([1, 2, 5].find((factor) => power * factor >= rough) ?? 10);
    const first = Math.ceil(this.from / step);
    const length = Math.max(0, Math.floor(this.to / step) - first + 1);
    const places = Array.from({ length }, (_, index) => (first + index) * step);
    return places.map((x) => ({ x, label: this.label(x, step) }));
  }
}

/** The index of the last of the rising `items` that is at most `x`, or -1.
 * @template Item @param {Item[]} items @param {number} x @param {(item: Item) => number} placeOf */
export function lastAtOrBefore(items, x, placeOf = Number) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (placeOf(items[middle]) <= x) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
