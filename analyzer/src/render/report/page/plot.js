// What all charts share: a canvas with axes, and zoom, pan and readout by pointer and keyboard.

import { el, keepDrawn, penOf, theme } from "./dom.js";
import { roundSize } from "./format.js";
import { hideTipOf, showTip } from "./tip.js";

/** @import { Viewport } from "./viewport.js" */
/** @typedef {CanvasRenderingContext2D} Pen */
/** @typedef {(bytes: number) => number} Scale */

/**
 * @typedef {object} Content
 * @property {string} name For screen readers.
 * @property {number} height
 * @property {(pen: Pen, plot: Plot) => void} draw
 * @property {(x: number, reach: number) => string[]} read The values at `x`. `reach` is a pixel's span.
 * @property {(x: number) => void} [pick]
 */

const AXIS_HEIGHT = 38;
const LEAST_DRAG = 6;

export class Plot {
  left = 62;
  /** Between the axes, as last drawn. */
  width = 1;
  /** @type {{x: number, pans: boolean} | null} */
  drag = null;
  /** The picture without the cursor. */
  backdrop = el("canvas");

  /** @param {Viewport} viewport @param {Content} content */
  constructor(viewport, content) {
    this.viewport = viewport;
    this.content = content;
    this.bottom = content.height - AXIS_HEIGHT;
    const style = `height: ${content.height}px`;
    this.canvas = el("canvas", {
      class: "plot",
      tabindex: "0",
      role: "application",
      "aria-label": content.name,
      style,
    });
    viewport.addEventListener("move", () => this.draw());
    viewport.addEventListener("point", () => this.drawCursor());
    keepDrawn(this.canvas, () => this.draw());
    this.listen();
  }

  /** However far outside the chart that is. @param {number} x */
  farPixel(x) {
    return this.left + ((x - this.viewport.from) / this.viewport.span) * this.width;
  }

  /** No more than the chart's width outside it. @param {number} x */
  pixel(x) {
    return Math.max(this.left - this.width, Math.min(this.farPixel(x), this.left + 2 * this.width));
  }

  /** @param {MouseEvent} event */
  placeOf(event) {
    const pixels = event.clientX - this.canvas.getBoundingClientRect().left - this.left;
    return this.viewport.from + Math.max(0, Math.min(pixels / this.width, 1)) * this.viewport.span;
  }

  draw() {
    this.width = Math.max(1, this.canvas.clientWidth - this.left - 10);
    const pen = penOf(this.canvas, this.content.height);
    const longest = pen.measureText(
      this.viewport.label(this.viewport.to, Math.max(1, this.viewport.span / 100)),
    ).width;
    pen.textAlign = "center";
    for (const { x, label } of this.viewport.ticks(this.width / Math.max(90, longest + 30))) {
      const half = pen.measureText(label).width / 2;
      pen.fillStyle = theme("faint");
      pen.fillRect(this.pixel(x), this.bottom, 1, 4);
      pen.fillText(
        label,
        Math.min(this.pixel(x), this.canvas.clientWidth - half),
        this.bottom + 13,
      );
    }
    const title = this.viewport.axis === "time" ? "Time since the start" : "Event number";
    pen.fillText(this.viewport.title || title, this.left + this.width / 2, this.bottom + 30);
    pen.fillRect(this.left, this.bottom, this.width, 1);
    this.content.draw(pen, this);
    this.drawMoment(pen);
    [this.backdrop.width, this.backdrop.height] = [this.canvas.width, this.canvas.height];
    this.backdrop.getContext("2d")?.drawImage(this.canvas, 0, 0);
  }

  /** Marks the moment whose holders are shown. @param {Pen} pen */
  drawMoment(pen) {
    const { moment, from, to } = this.viewport;
    if (!moment || moment.x < from || moment.x > to) return;
    const at = this.pixel(moment.x);
    pen.fillStyle = theme("pending");
    pen.fillRect(at - 0.75, 0, 1.5, this.bottom);
    pen.fill(new Path2D(`M${at} ${this.bottom - 9}l6 9h-12z`));
  }

  drawCursor() {
    const pen = penOf(this.canvas, this.content.height);
    pen.drawImage(this.backdrop, 0, 0, this.canvas.clientWidth, this.content.height);
    if (this.viewport.cursor === null) return;
    const at = this.pixel(this.viewport.cursor);
    pen.fillStyle = theme("faint");
    pen.fillRect(at, 0, 1, this.bottom);
    pen.globalAlpha = 0.2;
    if (this.drag && !this.drag.pans)
      pen.fillRect(at, 0, this.pixel(this.drag.x) - at, this.bottom);
  }

  /** Keeps what `draw` draws between the axes. @param {Pen} pen @param {() => void} draw */
  clipped(pen, draw) {
    pen.save();
    pen.beginPath();
    pen.rect(this.left - 3, 0, this.width + 10, this.bottom);
    pen.clip();
    draw();
    pen.restore();
  }

  /** Draws an axis of sizes from the height `zero` to the height `end`, and returns its scale.
   * It is logarithmic if `least` is given.
   * @param {Pen} pen @param {number} zero @param {number} end @param {number} most
   * @param {number} [least] @returns {Scale} */
  sizeAxis(pen, zero, end, most, least) {
    const wanted = Math.abs(end - zero) / 36;
    const floor = least === undefined ? 0 : Math.floor(Math.log2(Math.max(1, least))) - 1;
    const measure = (/** @type {number} */ bytes) =>
      least === undefined ? bytes : Math.max(0, Math.log2(bytes) - floor);
    const top = Math.max(1, measure(most) * 1.04);
    const step =
      least === undefined ? 2 ** Math.ceil(Math.log2(top / wanted)) : Math.ceil(top / wanted);
    const scale = (/** @type {number} */ bytes) => zero + (measure(bytes) / top) * (end - zero);
    pen.textAlign = "right";
    // Logarithmic ticks count from the top, where the requests that matter are.
    const first =
      least === undefined
        ? 0
        : (Math.floor(top) % step) + (Math.floor(top) % step < step / 2 ? step : 0);
    for (let at = first; at <= top; at += Math.max(1, step)) {
      const bytes = least === undefined ? at : 2 ** (floor + at);
      pen.fillStyle = theme("rule");
      pen.fillRect(this.left, Math.round(scale(bytes)), this.width, 1);
      pen.fillStyle = theme("faint");
      pen.fillText(bytes ? roundSize(bytes) : "0", this.left - 7, Math.max(6, scale(bytes)));
    }
    return scale;
  }

  /** Writes beside the pixel `x`, on the side that has room.
   * @param {Pen} pen @param {string} text @param {number} x @param {number} y */
  caption(pen, text, x, y, color = "ink") {
    const width = pen.measureText(text).width;
    const left =
      x + 8 + width < this.left + this.width ? x + 8 : Math.max(this.left, x - 8 - width);
    pen.save();
    [pen.fillStyle, pen.globalAlpha, pen.textAlign] = [theme("paper"), 0.85, "left"];
    pen.fillRect(left - 2, y - 8, width + 4, 16);
    [pen.fillStyle, pen.globalAlpha] = [theme(color), 1];
    pen.fillText(text, left, y);
    pen.restore();
  }

  /** @param {number} x @param {number} [pointerY] */
  pointAt(x, pointerY) {
    const { viewport, content } = this;
    viewport.point(x);
    const [at, box] = [viewport.cursor ?? x, this.canvas.getBoundingClientRect()];
    showTip(
      this.canvas,
      content.read(at, viewport.span / this.width),
      box.left + this.pixel(at),
      pointerY ?? box.top + 30,
    );
  }

  listen() {
    const { canvas, viewport } = this;
    const leave = () => {
      this.drag = null;
      viewport.point(null);
      hideTipOf(canvas);
    };
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.drag = { x: this.placeOf(event), pans: event.shiftKey };
      this.pointAt(this.drag.x, event.clientY);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (this.drag?.pans) viewport.pan((this.drag.x - this.placeOf(event)) / viewport.span);
      this.pointAt(this.placeOf(event), event.clientY);
    });
    canvas.addEventListener("pointerup", (event) => {
      const [drag, x] = [this.drag, this.placeOf(event)];
      this.drag = null;
      if (!drag || drag.pans) return;
      if (Math.abs(this.pixel(x) - this.pixel(drag.x)) < LEAST_DRAG) return this.content.pick?.(x);
      viewport.show(Math.min(x, drag.x), Math.max(x, drag.x));
      leave();
    });
    // A finger leaves as it lifts, which is when its readout can first be seen.
    canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || leave());
    canvas.addEventListener("pointercancel", leave);
    canvas.addEventListener("blur", leave);
    canvas.addEventListener("dblclick", () => viewport.reset());
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.onKey(event));
  }

  /** A plain wheel still scrolls the page. @param {WheelEvent} event */
  onWheel(event) {
    if (event.ctrlKey || event.metaKey) {
      this.viewport.zoom(
        Math.exp(Math.max(-60, Math.min(event.deltaY, 60)) / 120),
        this.placeOf(event),
      );
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.viewport.pan(event.deltaX / this.width);
    } else return;
    event.preventDefault();
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { viewport } = this;
    let x = viewport.cursor ?? viewport.from + viewport.span / 2;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (direction && event.shiftKey) viewport.pan(direction / 4);
    else if (direction) x = Math.round(x + direction * Math.max(1, viewport.span / 100));
    else if (event.key === "+" || event.key === "=") viewport.zoom(0.5, x);
    else if (event.key === "-") viewport.zoom(2, x);
    else if (event.key === "0") viewport.reset();
    else if (event.key === "Escape") return viewport.point(null);
    else if (event.key === "Enter") this.content.pick?.(x);
    else return;
    event.preventDefault();
    this.pointAt(x);
  }
}
