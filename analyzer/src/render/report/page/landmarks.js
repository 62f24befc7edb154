// What is pointed out along a chart's x axis: steps, phases, marks and gaps.

import { theme } from "./dom.js";
import { counted } from "./format.js";

/** @import { Pen, Plot } from "./plot.js" */

export const LANE_HEIGHT = 18;
/** How far below the lanes the names of marks and gaps may stand. */
const FLAG_ROWS = [26, 43, 60];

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
