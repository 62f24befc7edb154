// Charts of stacked bands, such as live memory by call site.
//
// The bands are known only at single instants. Instants that are drawn close together are joined.
// Others stand as separate columns, because a line between them would show a change that nobody saw.

import { el, theme } from "./dom.js";
import { exactSize, size } from "./format.js";
import { Plot } from "./plot.js";
import { lastAtOrBefore } from "./viewport.js";

/** @import { Pen, Scale } from "./plot.js" */
/** @import { Viewport } from "./viewport.js" */

/**
 * @typedef {object} Bands
 * @property {number[]} xs The instants, rising.
 * @property {{name: string, number: number, bytes: number[]}[]} bands From the bottom up. The
 *   number, from 1, gives a band its color, and is written in it for those who cannot tell colors apart.
 * @property {boolean} estimated
 * @property {(at: number) => string} heading Names an instant.
 * @property {(at: number) => boolean} [lasts] True if nothing changes between an instant and the next.
 * @property {(at: number) => boolean} [bridges] True if the total is known to go straight to the next.
 */

/**
 * @typedef {object} Ground What is drawn with the bands, and is known between their instants too.
 * @property {() => number} highest
 * @property {(pen: Pen, plot: Plot, scale: Scale) => void} [drawBehind]
 * @property {(pen: Pen, plot: Plot, scale: Scale) => void} [drawOver]
 * @property {(x: number) => string[]} [read]
 */

const HUES = [207, 32, 150, 330, 55, 265, 185, 0, 95, 240, 300, 15, 170, 75];
/** The number of the band that sums the rest, which is grey. */
export const REST = 0;
const MOST_JOINED_PIXELS = 24;
const COLUMN_PIXELS = 12;

/** @param {number} number @param {string} tint */
const bandColor = (number, tint) =>
  number === REST ? `hsl(0 0% ${tint})` : `hsl(${HUES[(number - 1) % HUES.length]} 60% ${tint})`;

/** The pixels that each instant in view covers. @param {Bands} bands @param {Plot} plot */
function columnsOf({ xs, lasts }, plot) {
  const { from, to } = plot.viewport;
  const first = Math.max(0, lastAtOrBefore(xs, from));
  const pixel = (/** @type {number} */ at) => plot.farPixel(xs[at]);
  const joinsNext = (/** @type {number} */ at) =>
    at >= 0 &&
    at + 1 < xs.length &&
    (lasts?.(at) || pixel(at + 1) - pixel(at) <= MOST_JOINED_PIXELS);
  const columns = [...xs.keys()].slice(first, lastAtOrBefore(xs, to) + 1).map((at) => ({
    at,
    left: Math.max(plot.left, pixel(at) - (joinsNext(at - 1) ? 0 : COLUMN_PIXELS / 2)),
    right: Math.min(
      plot.left + plot.width,
      joinsNext(at) ? pixel(at + 1) : pixel(at) + (joinsNext(at - 1) ? 2 : COLUMN_PIXELS / 2),
    ),
  }));
  return columns.filter(({ left, right }) => left <= right);
}

/** @param {Pen} pen @param {Plot} plot @param {Bands} data @param {Scale} scale */
function drawBridges(pen, plot, { xs, bands, bridges }, scale) {
  const starts = [...xs.keys()].filter((at) => bridges?.(at));
  let floors = xs.map(() => 0);
  pen.globalAlpha = 0.5;
  for (const { number, bytes } of bands) {
    const [shape, tops] = [new Path2D(), floors.map((floor, at) => floor + bytes[at])];
    for (const at of starts) {
      const [left, right] = [plot.farPixel(xs[at]), plot.farPixel(xs[at + 1])];
      shape.moveTo(left, scale(floors[at]));
      shape.lineTo(left, scale(tops[at]));
      shape.lineTo(right, scale(tops[at + 1]));
      shape.lineTo(right, scale(floors[at + 1]));
    }
    pen.fillStyle = bandColor(number, theme("tint"));
    pen.fill(shape);
    floors = tops;
  }
  pen.globalAlpha = 1;
}

/** @param {Pen} pen @param {Bands} data @param {ReturnType<typeof columnsOf>} columns @param {Scale} scale */
function drawBands(pen, data, columns, scale) {
  const floors = columns.map(() => 0);
  for (const { number, bytes } of data.bands) {
    const shape = new Path2D();
    let label = { room: 11, x: Number.NaN, y: 0 };
    for (const [index, { at, left, right }] of columns.entries()) {
      const [bottom, top] = [scale(floors[index]), scale(floors[index] + bytes[at])];
      const [from, to] = [Math.round(left), Math.round(right)];
      shape.rect(from, top, Math.max(1, to - from), bottom - top);
      floors[index] += bytes[at];
      const isInner = columns.length < 9 || (index > 3 && index < columns.length - 4);
      const room = scale(0) - scale(Math.min(...bytes.slice(Math.max(0, at - 1), at + 2)));
      if (isInner && room > label.room) label = { room, x: (from + to) / 2, y: (top + bottom) / 2 };
    }
    pen.fillStyle = bandColor(number, theme("tint"));
    pen.fill(shape);
    [pen.fillStyle, pen.textAlign] = [theme("on-fill"), "center"];
    if (number !== REST) pen.fillText(`${number}`, label.x, label.y);
  }
}

/** @param {string} name @param {Viewport} viewport @param {() => Bands} bandsNow They may get finer
 * with the zoom. @param {Ground} ground @param {(x: number) => void} [pick] */
export function bandsChart(name, viewport, bandsNow, ground, pick) {
  const key = el("div", { class: "legend" });
  /** @type {ReturnType<typeof columnsOf>} */
  let columns = [];
  /** @type {Plot} */
  const plot = new Plot(viewport, {
    name,
    height: 250,
    pick,
    draw(pen, plot) {
      const data = bandsNow();
      columns = columnsOf(data, plot);
      const totals = columns.map(({ at }) =>
        data.bands.reduce((sum, band) => sum + band.bytes[at], 0),
      );
      const scale = plot.sizeAxis(pen, plot.bottom, 6, Math.max(ground.highest(), ...totals));
      plot.clipped(pen, () => {
        ground.drawBehind?.(pen, plot, scale);
        drawBridges(pen, plot, data, scale);
        drawBands(pen, data, columns, scale);
        ground.drawOver?.(pen, plot, scale);
      });
      const swatch = (/** @type {number} */ number) => {
        const style = `background: ${bandColor(number, "var(--tint)")}`;
        return el("b", { class: "swatch", style }, number === REST ? "·" : `${number}`);
      };
      key.replaceChildren(
        ...data.bands
          .toSorted((a, b) => (a.number || Infinity) - (b.number || Infinity))
          .map((band) => el("span", {}, swatch(band.number), band.name)),
      );
    },
    read(x) {
      const [{ bands, estimated, heading }, pixel] = [bandsNow(), plot.pixel(x)];
      const at = columns.findLast(({ left, right }) => left - 1 <= pixel && pixel <= right + 1)?.at;
      if (at === undefined)
        return [
          "Not known here",
          "The bands are known only at the columns.",
          ...(ground.read?.(x) ?? []),
        ];
      const lines = bands
        .filter(({ bytes }) => bytes[at] > 0)
        .map(({ name, number, bytes }) => {
          const amount = estimated ? `about ${size(bytes[at])}` : exactSize(bytes[at]);
          return `${number === REST ? "" : `${number}. `}${name}: ${amount}`;
        });
      return [heading(at), ...lines.reverse()];
    },
  });
  return [key, plot.canvas];
}
