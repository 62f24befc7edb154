// The paired chart: request sizes above a common zero line, and the pool's totals below it.

import { el, theme } from "./dom.js";
import { capitalized, count, exactSize, size, time } from "./format.js";
import { drawLandmarks, LANE_HEIGHT, lanesOf, readLandmarks } from "./landmarks.js";
import { drawLine, highestOf, isDense, readLines } from "./lines.js";
import { lastAtOrBefore } from "./viewport.js";

/** @import { Curve, Pyramid, Track } from "./detail.js" */
/** @import { Content, Pen, Plot, Scale } from "./plot.js" */
/** @import { Viewport } from "./viewport.js" */
/** @typedef {{log: boolean, samples: boolean}} Look */

/** As `Density::CELL_COLUMNS`. */
const CELL_COLUMNS = 3;
const SAMPLE_STYLE = 2;
const KINDS = /** @type {Record<string, string>} */ ({
  allocate: "Allocation of",
  free: "Free of",
  failed: "Failed request for",
});

/** The entries in view, and the one before them. @param {Track} track @param {Viewport} viewport */
const entriesInView = (track, viewport) => [
  Math.max(0, lastAtOrBefore(track.x, viewport.from - 1e-3)),
  lastAtOrBefore(track.x, viewport.to) + 1,
];

/** @param {Track} track @param {Viewport} viewport @param {"allocated" | "reserved"} name */
export const highestIn = (track, viewport, name) =>
  track[name].most
    .slice(...entriesInView(track, viewport))
    .reduce((/** @type {number} */ most, bytes) => Math.max(most, bytes ?? 0), 0);

/** @param {Chart} chart @param {Track} track @param {Viewport} viewport */
function dotsInView(chart, track, viewport) {
  const isInView = (/** @type {[number, number]} */ [x]) => viewport.from <= x && x <= viewport.to;
  if (!track.events)
    return (chart.parts ?? [chart]).flatMap((part) => part.requests.dots ?? []).filter(isInView);
  const [first, end] = entriesInView(track, viewport);
  /** @type {[number, number][]} */
  const dots = [];
  for (let at = first; at < end; at++) {
    if (track.events.kind[at] === "allocate") dots.push([track.x[at], track.events.size_bytes[at]]);
  }
  return dots.filter(isInView);
}

/** @param {Pen} pen @param {Plot} plot @param {[number, number][]} dots @param {Scale} scale */
function drawDots(pen, plot, dots, scale) {
  pen.fillStyle = pen.strokeStyle = theme("request");
  if (dots.length < 600) {
    pen.beginPath();
    for (const [x, bytes] of dots) pen.lineTo(plot.pixel(x), scale(bytes));
    pen.globalAlpha = 0.2;
    pen.stroke();
  }
  const side = dots.length < 600 ? 4 : dots.length < 10_000 ? 2.5 : 1.5;
  pen.globalAlpha = dots.length < 10_000 ? 0.85 : 0.5;
  for (const [x, bytes] of dots)
    pen.fillRect(plot.pixel(x) - side / 2, scale(bytes) - side / 2, side, side);
  pen.globalAlpha = 1;
}

/** @param {Pen} pen @param {Plot} plot @param {Chart} chart @param {Scale} scale */
function drawDensity(pen, plot, { timeline, requests: { density } }, scale) {
  if (!density) return;
  const { rows, counts, least_bytes: least, most_bytes: most } = density;
  const edges = Array.from({ length: rows + 1 }, (_, row) =>
    scale(least * (most / least) ** (row / rows)),
  );
  const cellSpan = ((timeline.to - timeline.from + 1) * CELL_COLUMNS) / timeline.columns;
  const cellOf = (/** @type {number} */ x) =>
    Math.max(0, Math.floor((x - timeline.from) / cellSpan));
  const first = cellOf(plot.viewport.from);
  const last = Math.min(cellOf(plot.viewport.to), counts.length / rows - 1);
  if (last < first) return;
  const joined = Math.ceil((last - first + 1) / plot.width);
  const fullest = counts.reduce((a, b) => Math.max(a, b), 1) * joined;
  const shades = new ImageData(Math.ceil((last - first + 1) / joined), rows);
  for (let column = 0; column < shades.width; column++) {
    const cell = first + column * joined;
    for (let row = 0; row < rows; row++) {
      let requests = 0;
      for (let at = cell; at < cell + joined; at++) requests += counts[at * rows + row] ?? 0;
      const alpha = requests && 0.25 + (0.75 * Math.log(requests)) / Math.log(fullest + 1);
      shades.data[4 * (row * shades.width + column) + 3] = 255 * alpha;
    }
  }
  const image = tinted(shades, theme("request"));
  const [from, to] = [first, first + shades.width * joined].map((cell) =>
    plot.farPixel(timeline.from + cell * cellSpan),
  );
  pen.imageSmoothingEnabled = false;
  for (let row = 0; row < rows; row++) {
    const [top, bottom] = [Math.round(edges[row + 1]), Math.round(edges[row])];
    pen.drawImage(image, 0, row, shades.width, 1, from, top, to - from, Math.max(1, bottom - top));
  }
}

/** An image in one color, with the opacities of `shades`. @param {ImageData} shades @param {string} color */
function tinted(shades, color) {
  const image = el("canvas", { width: `${shades.width}`, height: `${shades.height}` });
  const pen = /** @type {Pen} */ (image.getContext("2d"));
  pen.putImageData(shades, 0, 0);
  [pen.globalCompositeOperation, pen.fillStyle] = ["source-in", color];
  pen.fillRect(0, 0, shades.width, shades.height);
  return image;
}

/** Steps, of which each pixel column keeps the lowest and the highest.
 * @param {Pen} pen @param {Plot} plot @param {Track} track @param {Scale} scale
 * @param {"allocated" | "reserved"} name @param {string} color */
export function drawCurve(pen, plot, track, scale, name, color = name) {
  const [curve, [first, end]] = [track[name], entriesInView(track, plot.viewport)];
  /** @type {{x: number, end: number, least: number, most: number, last: number}[]} */
  const columns = [];
  for (let at = first; at < end; at++) {
    const [least, most, last] = [curve.least[at], curve.most[at], curve.last[at]];
    if (least === null || most === null || last === null) continue;
    const [x, open] = [Math.round(plot.pixel(track.x[at])), columns.at(-1)];
    const end = Math.round(plot.pixel(track.xEnd[at]));
    if (open?.x !== x) columns.push({ x, end, least, most, last });
    else
      Object.assign(open, {
        end,
        least: Math.min(open.least, least),
        most: Math.max(open.most, most),
        last,
      });
  }
  if (columns.length === 0) return;
  const [line, bands] = [new Path2D(), new Path2D()];
  let held = columns[0].least;
  for (const { x, end, least, most, last } of columns) {
    if (end - x > 2) {
      // Only its extremes are known of a summary that is wider than a line.
      for (const [at, bytes] of [
        [x, held],
        [x, most],
        [end, most],
        [end, last],
      ])
        line.lineTo(at, scale(bytes));
      bands.rect(x, scale(least), end - x, scale(most) - scale(least));
    } else {
      for (const bytes of [held, ...(last < held ? [most, least] : [least, most]), last])
        line.lineTo(x, scale(bytes));
    }
    held = last;
  }
  line.lineTo(plot.left + plot.width, scale(held));
  const area = new Path2D(line);
  area.lineTo(plot.left + plot.width, scale(0));
  area.lineTo(columns[0].x, scale(0));
  pen.fillStyle = pen.strokeStyle = theme(color);
  [pen.globalAlpha, pen.lineWidth, pen.lineJoin] = [name === "reserved" ? 0.08 : 0.2, 1.4, "round"];
  pen.fill(area);
  pen.globalAlpha *= 2;
  pen.fill(bands);
  pen.globalAlpha = 1;
  pen.setLineDash(name === "reserved" ? [6, 3] : []);
  pen.stroke(line);
  pen.setLineDash([]);
}

/** @param {Pen} pen @param {Plot} plot @param {Chart} chart @param {number} top */
function drawFailures(pen, plot, { failures }, top) {
  const shown = failures.filter(({ x }) => plot.viewport.from <= x && x <= plot.viewport.to);
  [pen.fillStyle, pen.textAlign] = [theme("alarm"), "center"];
  for (const { x } of shown) {
    pen.fillRect(plot.pixel(x) - 0.5, top + 16, 1.5, plot.bottom);
    pen.fillText("✖", plot.pixel(x), top + 9);
  }
  const last = shown.at(-1);
  if (!last) return;
  const text =
    last.request_bytes === null ? "failed request" : `failed request: ${size(last.request_bytes)}`;
  // In a narrow chart the first line is the axis's own.
  const isClear = plot.pixel(last.x) - plot.left > 310;
  plot.caption(pen, text, plot.pixel(last.x), top + (isClear ? 9 : 26), "alarm");
}

/** @param {string} name @param {Curve} curve @param {number} at */
function readCurve(name, { least, most }, at) {
  const [low, high] = [least[at], most[at]];
  if (low === null || high === null) return [];
  return [
    low === high ? `${name}: ${exactSize(high)}` : `${name}: ${size(low)} to ${exactSize(high)}`,
  ];
}

/** The entry to tell of: the highest under the pixel at `x`, or else the nearest.
 * @param {Track} track @param {number} x @param {number} reach */
export function entryAt(track, x, reach) {
  const last = lastAtOrBefore(track.x, x + Math.max(reach / 2, 0.5));
  let best = Math.max(0, last);
  for (let at = last - 1; at >= 0 && track.x[at] >= x - reach / 2; at--) {
    if (Number(track.allocated.most[at]) > Number(track.allocated.most[best])) best = at;
  }
  return best;
}

/** @param {Track} track @param {number} at @param {Viewport} viewport */
function readEntry(track, at, viewport) {
  const [first, last, timeUs] = [track.firstSeq[at], track.lastSeq[at], track.timeUs[at] ?? null];
  const when = viewport.axis === "time" ? track.x[at] : timeUs;
  const which =
    first === last ? `Event ${count(first)}` : `Events ${count(first)} to ${count(last)}`;
  const lines = [when === null ? which : `${which}, at ${time(when)}`];
  if (track.events) {
    const { kind, size_bytes: sizes, site, sites } = track.events;
    const what = KINDS[kind[at]] ?? `${capitalized(kind[at].replace("-", " "))}:`;
    const by = site[at];
    lines.push(`${what} ${exactSize(sizes[at])}${by === null ? "" : ` by ${sites[by]}`}`);
  }
  return [
    ...lines,
    ...readCurve("Allocated", track.allocated, at),
    ...readCurve("Reserved", track.reserved, at),
  ];
}

/** The pool's capacity, unless it is so far above the totals that it would flatten them.
 * @param {Chart} chart */
export function capacityOf({ capacity_bytes: capacity, slices }) {
  const isNear = (/** @type {Level | null} */ level) =>
    1.5 * (level?.most_bytes ?? 0) >= (capacity ?? 0);
  return slices.some((slice) => isNear(slice.reserved) || isNear(slice.allocated))
    ? capacity
    : null;
}

/** @param {Viewport} viewport @param {Pyramid} pyramid @param {Look} look @returns {Content} */
export function pairedChart(viewport, pyramid, look) {
  const lanes = lanesOf(pyramid.levels[pyramid.levels.length - 1].chart.landmarks);
  const top = lanes.length * LANE_HEIGHT;
  const samples = () => {
    const { samples: near } = pyramid.at(viewport).chart;
    return look.samples ? (near.some(isDense) ? near : pyramid.chart.samples) : [];
  };
  const capacity = capacityOf(pyramid.chart);
  return {
    name: "Request sizes above, and the pool's allocated and reserved totals below",
    height: 420 + top,
    draw(pen, plot) {
      const { chart, track } = pyramid.at(viewport);
      const zero = Math.round(top + (plot.bottom - top) * 0.54);
      const dots = dotsInView(chart, track, viewport);
      const [smallest, largest] = chart.request_range_bytes ?? [1, 1024];
      const dense = track.events
        ? []
        : (chart.parts ?? [chart]).filter((own) => own.requests.density);
      const biggest =
        dots.length > 0 && dense.length === 0 && !look.log
          ? dots.reduce((most, dot) => Math.max(most, dot[1]), 0)
          : largest;
      const above = plot.sizeAxis(pen, zero, top + 18, biggest, look.log ? smallest : undefined);

      const highest = Math.max(
        highestOf(samples(), viewport),
        capacity ?? 0,
        highestIn(track, viewport, "allocated"),
        highestIn(track, viewport, "reserved"),
      );
      const below = plot.sizeAxis(pen, zero, plot.bottom - 12, highest);

      plot.clipped(pen, () => {
        drawDots(pen, plot, dots, above);
        for (const part of dense) drawDensity(pen, plot, part, above);
        drawCurve(pen, plot, track, below, "reserved");
        drawCurve(pen, plot, track, below, "allocated");
        for (const line of samples()) drawLine(pen, plot, line, below, SAMPLE_STYLE);
        pen.fillStyle = theme("ink");
        pen.fillRect(plot.left, zero, plot.width, 1);
        for (let x = 0; capacity && x < plot.width; x += 4)
          pen.fillRect(plot.left + x, below(capacity), 1.5, 1.5);
        drawLandmarks(pen, plot, chart.landmarks, lanes);
        plot.caption(pen, "↑ Size of each request", plot.left - 4, top + 9, "faint");
        plot.caption(pen, "↓ Held by the pool", plot.left - 4, zero + 11, "faint");
        drawFailures(pen, plot, chart, top);
        const { peak } = pyramid.chart;
        if (!peak || peak.x < viewport.from || peak.x > viewport.to) return;
        [pen.fillStyle, pen.textAlign] = [theme("ink"), "center"];
        pen.fillText("◆", plot.pixel(peak.x), below(peak.bytes));
        plot.caption(pen, `peak: ${size(peak.bytes)}`, plot.pixel(peak.x), below(peak.bytes) + 10);
      });
    },
    read(x, reach) {
      const { chart, track } = pyramid.at(viewport);
      if (track.x.length === 0) return [];
      const at = entryAt(track, x, reach);
      const failure = chart.failures.find((own) => Math.abs(own.x - x) <= 4 * reach)?.request_bytes;
      const isTold = track.events?.kind[at] === "failed";
      return [
        ...readEntry(track, at, viewport),
        ...(failure && !isTold ? [`Nearby, a request for ${exactSize(failure)} failed`] : []),
        ...readLines(samples(), track.x[at], viewport),
        ...readLandmarks(chart.landmarks, track.events ? track.x[at] : x, reach),
      ];
    },
  };
}
