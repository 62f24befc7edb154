// The resident memory of the whole process: its parts over time, and who holds them.

import { bandsChart } from "./bands.js";
import { choices } from "./choices.js";
import { choice, drawAllIn, el, legend, note, section } from "./dom.js";
import { capitalized, counted, sentence, size, time } from "./format.js";
import { siteCell } from "./holders.js";
import { drawLandmarks } from "./landmarks.js";
import { drawLine, highestOf, isInReach, lineEntry, readLines } from "./lines.js";
import { table } from "./table.js";
import { zoomButtons } from "./timeline.js";
import { Viewport } from "./viewport.js";

/** @import { Bands, Ground } from "./bands.js" */

/** Each part's name, and the number that gives it its color. */
const PARTS = /** @type {Record<string, [string, number]>} */ ({
  live: ["live blocks", 1],
  idle: ["idle heap", 2],
  mapped: ["mappings", 3],
  files: ["files", 4],
  stacks: ["stacks", 5],
  recorder: ["recorder", 6],
  unexplained: ["unexplained", 7],
});
/** Two censuses are bridged if every sample between them is this near, as a share of the peak. */
const NEAR_SHARE = 0.1;
const RSS_STYLE = 2;

/** @param {ResidentChart} chart @returns {Bands} */
function partsOverTime({ x: xs, bands, rss, peak, is_estimate: estimates }) {
  const totals = xs.map((_, at) => bands.reduce((sum, band) => sum + band.bytes[at], 0));
  const bridged = xs.map((from, at) => {
    const [to, rise] = [xs[at + 1], totals[at + 1] - totals[at]];
    const strays = (/** @type {number[]} */ [x, bytes]) =>
      from < x &&
      x < to &&
      Math.abs(totals[at] + (rise * (x - from)) / (to - from) - bytes) > NEAR_SHARE * peak[1];
    return to !== undefined && !rss?.points.some(strays);
  });
  return {
    xs,
    bands: bands.map(({ part, bytes }) => ({
      name: PARTS[part][0],
      number: PARTS[part][1],
      bytes,
    })),
    estimated: false,
    heading: (at) =>
      `Census at ${time(xs[at], 1000)}: ${size(totals[at])} resident` +
      (estimates[at] ? ", in estimated parts" : ""),
    bridges: (at) => bridged[at],
  };
}

/** @param {ResidentMoment} moment @param {string} name */
function residentHolders({ top, calls, nearness }, name) {
  const rows = top.sites.map((site, row) => ({ site, row }));
  const describe = (/** @type {Site} */ site) => () =>
    site.stacks > 1 ? `The largest of its ${counted(site.stacks, "stack")}:` : "Its one stack:";
  const grid = table(
    "resident",
    top.estimated_bytes > 0
      ? "Resident memory, by holder (estimated)"
      : "Resident memory, by holder",
    rows,
    [
      { name: "Resident", kind: "bytes", value: ({ site }) => site.bytes },
      { name: "± Error", kind: "bytes", value: ({ site }) => site.error_bytes || null },
      {
        name: "Share",
        kind: "share",
        value: ({ site }) => site.bytes / Math.max(1, top.rss_bytes),
      },
      { name: "Never touched", kind: "bytes", value: ({ site }) => site.untouched_bytes || null },
      { name: "Part", value: ({ site }) => site.parts.map((part) => PARTS[part][0]).join(", ") },
      {
        name: "Holder",
        kind: "long",
        value: ({ site }) => site.name,
        show: ({ site, row }) => siteCell("resident", site, calls, row, describe(site)),
      },
    ],
    { about: [choices.subject.process, "process", name] },
  );
  const rest = `${size(top.other_bytes)} more is in ${counted(top.other_sites, "smaller row")}.`;
  return el(
    "div",
    {},
    el("p", {}, `At ${top.at.description}, ${size(top.rss_bytes)} was resident. ${nearness}`),
    ...top.remarks.map((remark) => note(sentence(remark))),
    grid,
    top.other_sites > 0 && note(`${rest} \`poolscope top --pool process\` lists them.`),
  );
}

/** @param {View} view */
export function residentSection({ resident, summary }) {
  if (!resident) return null;
  const { chart } = resident;
  const viewport = new Viewport("time", chart.timeline.from, chart.timeline.to).keepAs("zoom.rss");
  const [peakX, peakBytes] = chart.peak;
  const lines = [chart.rss ?? [], chart.limit ?? []]
    .flat()
    .filter((line) => isInReach(line, peakBytes));
  const isPeakInView = () => viewport.from <= peakX && peakX <= viewport.to;
  /** @type {Ground} */
  const samples = {
    highest: () => Math.max(highestOf(lines, viewport), isPeakInView() ? peakBytes : 0) * 1.08,
    drawOver(pen, plot, scale) {
      for (const line of lines) drawLine(pen, plot, line, scale, RSS_STYLE);
      drawLandmarks(pen, plot, { ...chart.landmarks, bands: [] }, []);
      if (isPeakInView())
        plot.caption(pen, `peak: ${size(peakBytes)}`, plot.pixel(peakX), scale(peakBytes) - 10);
    },
    read: (x) => readLines(lines, Math.round(x), viewport),
  };
  const bands = partsOverTime(chart);

  const names = /** @type {const} */ (["peak", "end"]);
  const wasCutOff = summary.oom_killed || summary.status === "killed";
  const first = names.find((name) => name === choices.get("rss")) ?? (wasCutOff ? "end" : "peak");
  const holders = el("div");
  const show = (/** @type {"peak" | "end"} */ name) => {
    holders.replaceChildren(residentHolders(resident[name], name));
    viewport.moment = { x: resident[name].top.time_us };
  };
  const choose = (/** @type {number} */ index) => {
    choices.set({ rss: names[index] });
    show(names[index]);
    drawAllIn(element);
  };
  show(first);
  const moments = choice("Holders at", names.map(capitalized), names.indexOf(first), choose);
  const element = section(
    "account",
    "The whole process",
    el("div", { class: "controls" }, moments, zoomButtons(viewport)),
    legend(lines.map((line) => lineEntry(line, RSS_STYLE))),
    ...bandsChart("Resident memory, in parts", viewport, () => bands, samples),
    note(
      `The parts were measured at ${chart.x.length === 1 ? "one census" : `${chart.x.length} censuses`} ` +
        "of the process's pages. Paler bands join two censuses where the samples of RSS between them agree.",
    ),
    holders,
  );
  return element;
}
