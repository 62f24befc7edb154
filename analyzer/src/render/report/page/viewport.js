// The stretch of the x axis that linked charts show, and the place that they point at.

import { count, time } from "./format.js";

const LEAST_SPAN = 8;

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
  }

  get span() {
    return this.to - this.from;
  }

  get isZoomed() {
    return this.from > this.least || this.to < this.most;
  }

  /** @param {number} from @param {number} to */
  show(from, to) {
    const span = Math.min(Math.max(to - from, LEAST_SPAN), this.most - this.least);
    this.from = Math.max(this.least, Math.min((from + to - span) / 2, this.most - span));
    this.to = this.from + span;
    this.dispatchEvent(new Event("move"));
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
    this.show(this.from + this.span * share, this.to + this.span * share);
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
    const step = power * ([1, 2, 5].find((factor) => power * factor >= rough) ?? 10);
    const first = Math.ceil(this.from / step);
    const length = Math.max(0, Math.floor(this.to / step) - first + 1);
    const places = Array.from({ length }, (_, index) => (first + index) * step);
    return places.map((x) => ({ x, label: this.label(x, step) }));
  }
}

/** The index of the last of the rising `xs` that is at most `x`, or -1.
 * @param {ArrayLike<number>} xs @param {number} x */
export function lastAtOrBefore(xs, x) {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] <= x) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
