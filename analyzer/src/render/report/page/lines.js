// Landmarks, and the charts that are made of plain lines or bands: samples, call sites, the trend.

import { rising } from "./detail.js";
import { el, legend, note, theme } from "./dom.js";
import { count, counted, exactSize, size } from "./format.js";
import { Plot } from "./plot.js";
import { lastAtOrBefore } from "./viewport.js";

/** @import { Pen, Scale } from "./plot.js" */
/** @import { Viewport } from "./viewport.js" */

export const LANE_HEIGHT = 18;
/** How far below the lanes the names of marks and gaps may stand. */
const FLAG_ROWS = [26, 43, 60];
const HUES = [207, 32, 150, 330, 55, 265, 185];

/** @type {{color: string, dash: number[], sign: string}[]} */
const STROKES = [
  { color: "allocated", dash: [], sign: "━━" },
  { color: "reserved", dash: [6, 3], sign: "╍╍" },
  { color: "sample", dash: [2, 3], sign: "┉┉" },
  { color: "pending", dash: [9, 3, 2, 3], sign: "━·━" },
  { color: "request", dash: [12, 5], sign: "━ ━" },
];

/** Which row above the chart each band takes: steps first, then phases by depth.
 * @param {Landmarks} landmarks */
export function lanesOf({ bands }) {
  return [...new Set(bands.map((band) => (band.step === null ? band.depth : -1)))].sort();
}

/** @param {Landmarks["bands"][0]} band */
const bandName = (band) => (band.step === null ? band.name : `step ${band.step}`);

/** @param {Pen} pen @param {Plot} plot @param {Landmarks} landmarks @param {number[]} lanes */
export function drawLandmarks(pen, plot, landmarks, lanes) {
  const [panel, rule, ink, faint] = ["panel", "rule", "ink", "faint"].map(theme);
  const [top, right] = [lanes.length * LANE_HEIGHT, plot.left + plot.width];
  pen.textAlign = "left";
  for (const band of landmarks.bands) {
    const lane = lanes.indexOf(band.step === null ? band.depth : -1);
    const from = Math.max(plot.left, plot.pixel(band.from));
    const width = Math.min(right, plot.pixel(band.to)) - from;
    if (width <= 0 || lane < 0) continue;
    pen.fillStyle = lane % 2 ? panel : rule;
    pen.fillRect(from, lane * LANE_HEIGHT, Math.max(0.5, width - 1), LANE_HEIGHT - 2);
    let name = bandName(band).slice(0, 200);
    if (band.step !== null && pen.measureText(name).width > width - 6) name = `${band.step}`;
    while (width > 40 && name.length > 3 && pen.measureText(name).width > width - 6)
      name = `${name.slice(0, -2)}…`;
    pen.fillStyle = ink;
    if (pen.measureText(name).width <= width - 6)
      pen.fillText(name, from + 3, lane * LANE_HEIGHT + 8);
  }
  const free = FLAG_ROWS.map(() => 0);
  const flag = (/** @type {number} */ x, /** @type {string} */ text, color = "faint") => {
    const at = plot.pixel(x);
    if (at < plot.left || at > right + 8) return;
    pen.fillStyle = theme(color);
    const width = pen.measureText(text).width + 12;
    const from = at + width < right ? at : at - width;
    const row = free.findIndex((end) => end <= from);
    const start = top + (FLAG_ROWS[row] ?? 8) - 8;
    for (let y = start; y < plot.bottom; y += 6) pen.fillRect(at, y, 1, 2);
    if (row < 0) return;
    plot.caption(pen, text, at - 4, top + FLAG_ROWS[row], color);
    free[row] = from + width;
  };
  for (const hole of landmarks.holes) {
    [pen.fillStyle, pen.globalAlpha] = [faint, 0.25];
    pen.fillRect(
      plot.pixel(hole.from),
      top,
      plot.pixel(hole.to) - plot.pixel(hole.from),
      plot.bottom - top,
    );
    pen.globalAlpha = 1;
  }
  const { holes, marks, detail_begins: begins } = landmarks;
  /** @type {[number, string, string?][]} */
  const flags = marks.map(([x, name]) => [
    x,
    `⚑ ${name.length > 60 ? `${name.slice(0, 59)}…` : name}`,
  ]);
  for (const hole of holes) flags.push([hole.from, "gap", "alarm"]);
  if (begins !== null) flags.push([begins, "single events begin"]);
  for (const one of flags.sort((a, b) => a[0] - b[0])) flag(...one);
}

/** @param {Landmarks} landmarks @param {number} x @param {number} reach */
export function readLandmarks({ bands, marks, holes }, x, reach) {
  const around = bands.filter((band) => band.from <= x && x < band.to).map(bandName);
  const isNear = (/** @type {number} */ from, to = from) =>
    from - 4 * reach <= x && x <= to + 4 * reach;
  const lost = (/** @type {Maybe} */ events) =>
    events === null ? "events" : counted(events, "event");
  return [
    ...(around.length ? [`In ${around.join(" › ")}`] : []),
    ...marks
      .filter((mark) => isNear(mark[0]))
      .slice(0, 3)
      .map((mark) => `Mark: ${mark[1]}`),
    ...holes
      .filter((hole) => isNear(hole.from, hole.to))
      .map((hole) => `Gap: ${lost(hole.events)} lost`),
  ];
}

/** @param {Pen} pen @param {Plot} plot @param {Line} line @param {Scale} scale @param {number} style */
export function drawLine(pen, plot, line, scale, style) {
  const { color, dash } = STROKES[style % STROKES.length];
  pen.beginPath();
  for (const [x, bytes] of pointsInView(line, plot.viewport)) {
    pen.lineTo(plot.farPixel(x), scale(bytes));
  }
  [pen.strokeStyle, pen.lineWidth] = [theme(color), 1.6];
  pen.setLineDash(dash);
  pen.stroke();
  pen.setLineDash([]);
  if (isDense(line)) return;
  pen.fillStyle = theme(color);
  for (const [x, bytes] of line.points) pen.fillRect(plot.pixel(x) - 3, scale(bytes) - 3, 6, 6);
}

/** False if a line has so few points that what joins them is mostly a guess. @param {Line} line */
export const isDense = (line) => line.points.length >= 10;

/** True if a line on the same axis would leave little to see of `bytes`.
 * @param {Line} line @param {number} bytes */
export const flattens = (line, bytes) => line.points.some((point) => point[1] > 4 * bytes);

/** With one more on each side. @param {Line} line @param {Viewport} viewport */
function pointsInView({ points }, { from, to }) {
  const xs = points.map((point) => point[0]);
  return points.slice(Math.max(0, lastAtOrBefore(xs, from)), lastAtOrBefore(xs, to) + 2);
}

/** @param {Line[]} lines @param {Viewport} viewport */
export function highestOf(lines, viewport) {
  const points = lines.flatMap((line) => pointsInView(line, viewport));
  return points.reduce((most, point) => Math.max(most, point[1]), 0);
}

/** @param {Line[]} lines @param {number} x */
export function readLines(lines, x) {
  return lines.flatMap(({ name, points }) => {
    const point = points.findLast((own) => own[0] <= x);
    return point ? [`${name}: ${exactSize(point[1])}`] : [];
  });
}

/** @param {Viewport} viewport @param {Line[]} lines @param {Landmarks | null} landmarks
 * @param {(x: number) => string} heading */
export function lineChart(viewport, lines, landmarks, heading = (x) => viewport.label(x)) {
  const lanes = landmarks ? lanesOf(landmarks) : [];
  const { canvas } = new Plot(viewport, {
    name: `Chart of ${lines.flatMap((line) => (line.points.length ? line.name : [])).join(", ")}`,
    height: landmarks ? 340 : 220,
    draw(pen, plot) {
      const scale = plot.sizeAxis(
        pen,
        plot.bottom,
        lanes.length * LANE_HEIGHT + 6,
        highestOf(lines, viewport),
      );
      plot.clipped(pen, () => {
        for (const [style, line] of lines.entries()) drawLine(pen, plot, line, scale, style);
        if (landmarks) drawLandmarks(pen, plot, landmarks, lanes);
      });
    },
    read(place, reach) {
      const x = Math.round(place);
      return [
        heading(x),
        ...readLines(lines, x),
        ...(landmarks ? readLandmarks(landmarks, x, reach) : []),
      ];
    },
  });
  const stroke = (/** @type {number} */ index) => STROKES[index % STROKES.length];
  return el(
    "div",
    {},
    legend(
      lines.flatMap((line, i) =>
        line.points.length ? [[stroke(i).sign, stroke(i).color, line.name]] : [],
      ),
    ),
    canvas,
  );
}

/** Each band carries its site's number, so that color is not needed to tell them apart.
 * @param {Viewport} viewport @param {Stacked} stacked */
export function stackedChart(viewport, stacked) {
  const xs = viewport.axis === "time" ? rising(stacked.time_us) : stacked.seq;
  const fill = (/** @type {number} */ site, /** @type {string} */ tint) =>
    site < HUES.length ? `hsl(${HUES[site]} 60% ${tint})` : `hsl(0 0% ${tint})`;
  const tops = [xs.map(() => 0)];
  for (const [, bytes] of stacked.sites)
    tops.push(tops[tops.length - 1].map((below, at) => below + bytes[at]));
  const total = tops[tops.length - 1];

  const { canvas } = new Plot(viewport, {
    name: "Live memory by call site",
    height: 250,
    draw(pen, plot) {
      const first = Math.max(0, lastAtOrBefore(xs, viewport.from));
      const shown = [...xs.keys()].slice(first, lastAtOrBefore(xs, viewport.to) + 2);
      const pixel = (/** @type {number} */ at) => plot.farPixel(xs[at]);
      const scale = plot.sizeAxis(pen, plot.bottom, 6, Math.max(...shown.map((at) => total[at])));
      plot.clipped(pen, () => {
        const labels = stacked.sites.map(([, bytes], site) => {
          pen.beginPath();
          for (const at of shown) pen.lineTo(pixel(at), scale(tops[site + 1][at]));
          for (const at of shown.toReversed()) pen.lineTo(pixel(at), scale(tops[site][at]));
          [pen.fillStyle, pen.strokeStyle, pen.lineWidth] = [
            fill(site, theme("tint")),
            theme("faint"),
            0.4,
          ];
          pen.fill();
          pen.stroke();
          const inner = shown.filter(
            (at) => pixel(at) > plot.left + 12 && pixel(at) < plot.left + plot.width - 12,
          );
          const room = (/** @type {number} */ at) =>
            Math.min(...bytes.slice(Math.max(0, at - 1), at + 2));
          const at = inner.reduce((best, own) => (room(own) > room(best) ? own : best), inner[0]);
          return { at, site, height: at === undefined ? 0 : scale(0) - scale(room(at)) };
        });
        [pen.fillStyle, pen.textAlign] = [theme("on-fill"), "center"];
        for (const { at, site } of labels.filter((label) => label.height >= 11)) {
          pen.fillText(`${site + 1}`, pixel(at), scale((tops[site][at] + tops[site + 1][at]) / 2));
        }
      });
    },
    read(x) {
      const at = Math.max(0, lastAtOrBefore(xs, x));
      const amount = stacked.estimated
        ? (/** @type {number} */ bytes) => `about ${size(bytes)}`
        : exactSize;
      const sites = stacked.sites.map(
        ([name, bytes], site) => bytes[at] && `${site + 1}. ${name}: ${amount(bytes[at])}`,
      );
      return [
        `After event ${count(stacked.seq[at])}`,
        ...sites
          .filter((line) => line !== 0)
          .map(String)
          .reverse(),
      ];
    },
  });
  const entries = stacked.sites.map(([name], site) =>
    el(
      "span",
      {},
      el(
        "b",
        { class: "swatch", style: `background: ${fill(site, "var(--tint)")}` },
        `${site + 1}`,
      ),
      name,
    ),
  );
  const late =
    xs[0] > viewport.least + (viewport.most - viewport.least) / 50
      ? " Call sites are known only from where the bands begin."
      : "";
  const estimates = stacked.estimated ? " The bands are estimates." : "";
  return el(
    "div",
    { id: "stacked" },
    el("h3", {}, "Live memory by call site"),
    el("div", { class: "legend" }, ...entries),
    canvas,
    note(
      `Drawn from ${counted(xs.length, "instant")}, so a short spike may show only in the chart above.${late}${estimates}`,
    ),
  );
}
