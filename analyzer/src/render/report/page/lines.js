// Charts of plain lines: samples, an imported series, the trend.

import { el, legend, theme } from "./dom.js";
import { exactSize, size } from "./format.js";
import { drawLandmarks, LANE_HEIGHT, lanesOf, readLandmarks } from "./landmarks.js";
import { Plot } from "./plot.js";
import { lastAtOrBefore } from "./viewport.js";

/** @import { Pen, Scale } from "./plot.js" */
/** @import { Viewport } from "./viewport.js" */

/** @type {{color: string, dash: number[], sign: string}[]} */
const STROKES = [
  { color: "allocated", dash: [], sign: "━━" },
  { color: "reserved", dash: [6, 3], sign: "╍╍" },
  { color: "sample", dash: [2, 3], sign: "┉┉" },
  { color: "pending", dash: [9, 3, 2, 3], sign: "━·━" },
  { color: "request", dash: [12, 5], sign: "━ ━" },
  { color: "faint", dash: [], sign: "━━" },
  { color: "sample", dash: [], sign: "━━" },
  { color: "pending", dash: [2, 3], sign: "┉┉" },
];
const LIMIT_STROKE = { color: "ink", dash: [1.5, 4], sign: "┈┈" };

/** @param {Line} line @param {number} style */
const strokeOf = (line, style) => (line.is_limit ? LIMIT_STROKE : STROKES[style % STROKES.length]);

/** A line's entry in a legend. @param {Line} line @param {number} style
 * @returns {[string, string, string]} */
export function lineEntry(line, style) {
  const { sign, color } = strokeOf(line, style);
  const limit = line.is_limit ? line.points.at(-1) : undefined;
  return [sign, color, limit ? `${line.name}: ${size(limit[1])}` : line.name];
}

/** False for a limit so far above `bytes` that it would flatten the chart.
 * @param {Line} line @param {number} bytes */
export const isInReach = (line, bytes) =>
  !line.is_limit || line.points.some((point) => point[1] <= 2 * bytes);

/** The index of a line's last point at or before `x`, or -1. @param {Line} line @param {number} x */
const pointBefore = ({ points }, x) => lastAtOrBefore(points, x, (point) => point[0]);

/** With one more on each side. @param {Line} line @param {Viewport} viewport */
const pointsInView = (line, { from, to }) =>
  line.points.slice(Math.max(0, pointBefore(line, from)), pointBefore(line, to) + 2);

/** @param {Pen} pen @param {Plot} plot @param {Line} line @param {Scale} scale @param {number} style */
export function drawLine(pen, plot, line, scale, style) {
  const { color, dash } = strokeOf(line, style);
  const points = pointsInView(line, plot.viewport);
  pen.beginPath();
  // Of the points in one pixel column, the lowest and the highest are enough.
  for (let at = 0; at < points.length; ) {
    const x = plot.farPixel(points[at][0]);
    const first = points[at][1];
    let [least, most] = [first, first];
    for (; at < points.length && plot.farPixel(points[at][0]) < x + 0.5; at++)
      [least, most] = [Math.min(least, points[at][1]), Math.max(most, points[at][1])];
    for (const bytes of [first, least, most, points[at - 1][1]]) pen.lineTo(x, scale(bytes));
  }
  [pen.strokeStyle, pen.lineWidth, pen.lineJoin] = [theme(color), 1.6, "round"];
  pen.setLineDash(dash);
  pen.stroke();
  pen.setLineDash([]);
  if (line.is_limit || isDense({ ...line, points })) return;
  pen.fillStyle = theme(color);
  for (const [x, bytes] of points) pen.fillRect(plot.pixel(x) - 3, scale(bytes) - 3, 6, 6);
}

/** False if a line has so few points that what joins them is mostly a guess. @param {Line} line */
export const isDense = (line) => line.points.length >= 10;

/** True if a line on the same axis would leave little to see of `bytes`.
 * @param {Line} line @param {number} bytes */
export const flattens = (line, bytes) => line.points.some((point) => point[1] > 4 * bytes);

/** @param {Line[]} lines @param {Viewport} viewport */
export function highestOf(lines, viewport) {
  const points = lines.flatMap((line) => pointsInView(line, viewport));
  return points.reduce((most, point) => Math.max(most, point[1]), 0);
}

/** @param {Line} line @param {number} x @returns {[number, number] | undefined} */
function nearestPoint(line, x) {
  const at = pointBefore(line, x);
  const [before, after] = [line.points[at], line.points[at + 1]];
  return !before || (after && after[0] - x < x - before[0]) ? after : before;
}

/** Each line's nearest point. One that is not at `x` says where it is, since the line between two
 * points is no measurement. @param {Line[]} lines @param {number} x @param {Viewport} viewport */
export function readLines(lines, x, viewport) {
  return lines.flatMap((line) => {
    const [own, bytes] = nearestPoint(line, x) ?? [];
    if (own === undefined || bytes === undefined) return [];
    return [
      `${line.name}: ${exactSize(bytes)}${own === x || line.is_limit ? "" : `, at ${viewport.label(own)}`}`,
    ];
  });
}

/** @param {Viewport} viewport @param {() => Line[]} linesNow They may get finer with the zoom.
 * @param {Landmarks | null} landmarks @param {(x: number) => string} heading */
export function lineChart(viewport, linesNow, landmarks, heading) {
  const lanes = landmarks ? lanesOf(landmarks) : [];
  const styles = linesNow().map((line) => line.name);
  const values = linesNow().flatMap((line) => (line.is_limit ? [] : line.points));
  const highest = values.reduce((most, point) => Math.max(most, point[1]), 0);
  const isDrawn = (/** @type {Line} */ line) => line.points.length > 0 && isInReach(line, highest);
  const drawn = linesNow().filter(isDrawn);
  const { canvas } = new Plot(viewport, {
    name: `Chart of ${drawn.map((line) => line.name).join(", ")}`,
    height: landmarks ? 340 : 220,
    draw(pen, plot) {
      const lines = linesNow().filter(isDrawn);
      const top = lanes.length * LANE_HEIGHT + 6;
      const scale = plot.sizeAxis(pen, plot.bottom, top, highestOf(lines, viewport));
      plot.clipped(pen, () => {
        for (const line of lines) drawLine(pen, plot, line, scale, styles.indexOf(line.name));
        if (landmarks) drawLandmarks(pen, plot, landmarks, lanes);
      });
    },
    read(place, reach) {
      const measured = linesNow().filter((line) => !line.is_limit);
      const xs = measured.flatMap((line) => nearestPoint(line, place)?.[0] ?? []);
      const [x] = xs.sort((a, b) => Math.abs(a - place) - Math.abs(b - place));
      if (x === undefined) return [];
      return [
        heading(x),
        ...readLines(linesNow(), x, viewport),
        ...(landmarks ? readLandmarks(landmarks, place, reach) : []),
      ];
    },
  });
  const entry = (/** @type {Line} */ line) => lineEntry(line, styles.indexOf(line.name));
  return el("div", {}, legend(drawn.map(entry)), canvas);
}
