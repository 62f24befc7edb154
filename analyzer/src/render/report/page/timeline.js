// The section of charts over the run, and its controls.

import { bandsChart, REST } from "./bands.js";
import { choices } from "./choices.js";
import { Pyramid, rising } from "./detail.js";
import { button, choice, drawAllIn, el, legend, note, section } from "./dom.js";
import { count, counted, sentence, size } from "./format.js";
import { flattens, isDense, lineChart } from "./lines.js";
import { capacityOf, drawCurve, entryAt, highestIn, pairedChart } from "./paired.js";
import { Plot } from "./plot.js";
import { Viewport } from "./viewport.js";

/** @import { Bands, Ground } from "./bands.js" */
/** @import { Source } from "./data.js" */
/** @import { ChosenMoment } from "./moment.js" */
/** @import { Look } from "./paired.js" */

/** The server is asked once the viewport has rested this long. */
const REST_MS = 120;
const HINT =
  "Drag to zoom, Shift-drag to pan, double-click to reset. On the keyboard: ← → read values, " +
  "+ − zoom, Shift ← → pan, 0 resets.";

/** @param {Viewport} viewport */
export function zoomButtons(viewport) {
  return el(
    "span",
    { class: "choice" },
    button("+", () => viewport.zoom(0.4), { "aria-label": "Zoom in" }),
    button("−", () => viewport.zoom(2.5), { "aria-label": "Zoom out" }),
    button("←", () => viewport.pan(-0.5), { "aria-label": "Pan left" }),
    button("→", () => viewport.pan(0.5), { "aria-label": "Pan right" }),
    button("Whole run", () => viewport.reset()),
  );
}

/** Asks the server about the stretch in view whenever the zoom has rested and `isWanted`.
 * @template Answer
 * @param {Viewport} viewport @param {Source} source @param {string} path
 * @param {() => boolean} isWanted @param {(answer: Answer) => void} take
 * @param {HTMLElement} status Where a failure is told. */
function refine(viewport, source, path, isWanted, take, status) {
  let [timer, taken] = [0, ""];
  const fetchStretch = async () => {
    const asked = JSON.stringify(viewport.question);
    const answer = await source.ask(path, viewport.question);
    if (asked !== JSON.stringify(viewport.question)) return;
    taken = asked;
    take(answer);
    viewport.dispatchEvent(new Event("move"));
  };
  const tell = (/** @type {Error} */ error) => status.append(` ${sentence(error.message)}`);
  const update = () => {
    clearTimeout(timer);
    if (!source.isServed || !viewport.isZoomed || taken === JSON.stringify(viewport.question))
      return;
    if (isWanted()) timer = setTimeout(() => fetchStretch().catch(tell), REST_MS);
  };
  const known = source.known(path, viewport.question);
  if (known !== undefined) {
    taken = JSON.stringify(viewport.question);
    take(/** @type {Answer} */ (known));
  }
  viewport.addEventListener("move", update);
  update();
}

/** A line of text that follows the zoom. @param {Viewport} viewport @param {HTMLElement} line
 * @param {() => string} text */
function keepTold(viewport, line, text) {
  const update = () => line.replaceChildren(text());
  viewport.addEventListener("move", update);
  update();
  return line;
}

const detailLine = () => el("p", { class: "note", id: "detail", role: "status" });

/** Says what the paired chart shows, and how finely.
 * @param {Viewport} viewport @param {Pyramid} pyramid @param {Source} source */
function describeDetail(viewport, pyramid, source) {
  const { from, to, axis } = viewport;
  const { chart, track } = pyramid.at(viewport);
  const shown = `${axis === "seq" ? "Events " : ""}${viewport.label(from)} to ${viewport.label(to)}`;
  if (track.events) return `${shown}, with every event shown.`;
  const { timeline } = chart;
  const perColumn = Math.ceil((timeline.to - timeline.from + 1) / timeline.columns);
  const grain = axis === "seq" ? `${count(perColumn)} events` : viewport.label(perColumn);
  const more = source.isServed
    ? "Zoom in for single events, where the trace has them."
    : `This file has ${pyramid.stretches.length ? "single events only for some stretches, such as the end" : "no single events"}; ` +
      "poolscope report --serve reaches all that the trace holds.";
  return `${shown}, summarized: each column of ${grain} or more keeps its lowest and highest total. ${more}`;
}

/** The chart of a trace that has only a series or samples.
 * @param {LineChart} whole @param {Source} source */
function seriesSection(whole, source) {
  const { axis, from, to } = whole.timeline;
  const viewport = new Viewport(axis, from, to, axis === "seq" ? "Row, counted from 0" : "");
  viewport.keepAs("zoom");
  let near = { from, to, chart: whole };
  const chart = () => (near.from <= viewport.from && viewport.to <= near.to ? near.chart : whole);
  const isSummary = () => chart().points > (chart().lines[0]?.points.length ?? 0);
  const status = detailLine();
  const take = (/** @type {Zoom} */ { lines }) => {
    if (lines) near = { from: viewport.from, to: viewport.to, chart: lines };
  };
  refine(viewport, source, "/window", isSummary, take, status);
  const name = (/** @type {number} */ x) => `${axis === "seq" ? "Row " : ""}${viewport.label(x)}`;
  const describe = () =>
    `${name(viewport.from)} to ${viewport.label(viewport.to)}, ` +
    (isSummary()
      ? "summarized: only the lowest and the highest values of each column are drawn and can be read. " +
        (source.isServed
          ? "Zoom in for the others."
          : "poolscope report --serve reaches the others.")
      : "with every value shown.");
  return section(
    "timeline",
    "Over the run",
    el("div", { class: "controls" }, zoomButtons(viewport)),
    lineChart(viewport, () => chart().lines, whole.landmarks, name),
    keepTold(viewport, status, describe),
    whole.omitted_series > 0 &&
      note(
        `The chart has the series that rise most, and leaves out ${count(whole.omitted_series)}.`,
      ),
    note(HINT),
  );
}

/** Live memory by call site, in front of the pool's total.
 * @param {Stacked} whole @param {Viewport} viewport @param {Pyramid} pyramid @param {Source} source
 * @param {(x: number) => void} pick */
function sitesChart(whole, viewport, pyramid, source, pick) {
  // A site keeps its number and color at every zoom.
  const names = whole.sites.map(([name]) => name);
  const numberOf = (/** @type {string} */ name) => names.indexOf(name) + 1 || names.push(name);
  /** @param {Stacked} stacked @returns {Bands} */
  const bandsOf = ({ seq, time_us: times, sites, other_bytes: others, estimated }) => ({
    xs: viewport.axis === "time" ? rising(times) : seq,
    bands: sites
      .map(([name, bytes]) => ({ name, number: numberOf(name), bytes }))
      .concat(others ? [{ name: "other and unknown sites", number: REST, bytes: others }] : []),
    estimated,
    heading: (at) => `After event ${count(seq[at])}`,
    lasts: (at) => seq[at + 1] === seq[at] + 1,
  });
  const all = bandsOf(whole);
  let near = { from: 0, to: -1, bands: all };
  const bands = () => (near.from <= viewport.from && viewport.to <= near.to ? near.bands : all);
  const inView = () => bands().xs.filter((x) => viewport.from <= x && x <= viewport.to).length;
  const status = el("p", { class: "note" });
  const take = (/** @type {{stacked: Stacked | null}} */ { stacked }) => {
    if (stacked) near = { from: viewport.from, to: viewport.to, bands: bandsOf(stacked) };
  };
  refine(viewport, source, "/sites", () => inView() < Math.min(60, viewport.span), take, status);

  /** @type {Ground} */
  const total = {
    highest: () => highestIn(pyramid.at(viewport).track, viewport, "allocated"),
    drawBehind: (pen, plot, scale) =>
      drawCurve(pen, plot, pyramid.at(viewport).track, scale, "allocated", "faint"),
  };
  const describe = () =>
    `The call sites are known at ${counted(inView(), "instant")} of this stretch` +
    `${whole.estimated ? ", as estimates" : ""}. The grey line is the pool's total at all times.` +
    (viewport.isZoomed && !source.isServed
      ? " poolscope report --serve adds instants as you zoom."
      : "");
  const title = "Live memory by call site";
  return el(
    "div",
    { id: "stacked" },
    el("h3", {}, title),
    ...bandsChart(title, viewport, bands, total, pick),
    keepTold(viewport, status, describe),
  );
}

/** @param {Chart} chart @param {Look} look @param {MomentView | undefined} moment */
function pairedLegend(chart, look, moment) {
  /** @type {[string, string, string][]} */
  const entries = [
    ["■", "request", chart.has_request_sizes ? "Request" : "Request (its block's size)"],
    ["━━", "allocated", "Allocated: in use"],
  ];
  if (chart.slices.some((slice) => slice.reserved))
    entries.push(["╍╍", "reserved", "Reserved: taken from the system"]);
  const capacity = capacityOf(chart);
  if (capacity) entries.push(["┈┈", "ink", `Capacity: ${size(capacity)}`]);
  for (const { name } of look.samples ? chart.samples : [])
    entries.push(["┉┉", "sample", `${name}, sampled`]);
  if (moment) entries.push(["▲", "pending", `Holders shown at ${moment.name}`]);
  return legend(entries);
}

/** The charts of a pool along one axis.
 * @param {View} view @param {Axis} axis @param {Look} look @param {ChosenMoment} chosen */
function poolCharts(view, axis, look, chosen) {
  const { source } = chosen;
  const pyramid = new Pyramid(view, axis);
  const { from, to } = pyramid.chart.timeline;
  const viewport = new Viewport(axis, from, to).keepAs("zoom");
  const [key, status] = [el("div"), detailLine()];
  const take = (/** @type {Zoom} */ zoom) => {
    if (zoom.charts.length > 0)
      pyramid.window = { from: viewport.from, to: viewport.to, pyramid: new Pyramid(zoom, axis) };
  };
  refine(viewport, source, "/window", () => !pyramid.at(viewport).track.events, take, status);

  const pick = (/** @type {number} */ x) => {
    const { track } = pyramid.at(viewport);
    const seq = track.lastSeq[entryAt(track, x, viewport.span / plot.width)];
    if (source.isServed) chosen.choose(`seq:${seq}`);
  };
  const plot = new Plot(viewport, { ...pairedChart(viewport, pyramid, look), pick });
  plot.canvas.id = "paired";
  const lastSeq = (/** @type {MomentView} */ { blocks }) => blocks.at.next_seq - 1;
  const body = el(
    "div",
    {},
    key,
    plot.canvas,
    keepTold(viewport, status, () => describeDetail(viewport, pyramid, source)),
    note(
      HINT + (source.isServed ? " Click, or press Enter, to see who holds the memory there." : ""),
    ),
    view.stacked && sitesChart(view.stacked, viewport, pyramid, source, pick),
  );
  const redraw = () => {
    const { shown } = chosen;
    const x =
      shown && ((axis === "time" ? shown.time_us : null) ?? pyramid.placeOf(lastSeq(shown)));
    viewport.moment = x === undefined ? null : { x: Math.max(from, Math.min(x, to)) };
    key.replaceChildren(pairedLegend(pyramid.chart, look, shown));
    if (body.isConnected) drawAllIn(body);
  };

  const buttons = zoomButtons(viewport);
  for (const [name, at] of Object.entries({ Peak: "peak", Failure: "oom" })) {
    const moment = chosen.find(at);
    const jump = (/** @type {MomentView} */ own) => {
      viewport.show(...pyramid.around(lastSeq(own)));
      chosen.choose(own.at);
    };
    if (moment) buttons.append(button(name, () => jump(moment)));
  }
  return { pyramid, viewport, body, buttons, redraw };
}

/** @param {View} view @param {ChosenMoment} chosen */
export function timelineSection(view, chosen) {
  if (view.lines) return seriesSection(view.lines, chosen.source);
  const axes = [...new Set(view.charts.map((chart) => chart.timeline.axis))];
  if (axes.length === 0) return null;
  const [{ request_range_bytes: range, samples, peak }] = view.charts;
  const showsWell = (/** @type {Line} */ line) =>
    isDense(line) && !flattens(line, peak?.bytes ?? 0);
  const [scale, sampled] = [choices.get("requests"), choices.get("samples")];
  const look = {
    log: scale ? scale === "log" : range !== null && range[1] > range[0] * 1000,
    samples: sampled ? sampled === "shown" : samples.some(showsWell),
  };
  const axis = axes.find((own) => own === choices.get("axis")) ?? axes[0];
  let charts = poolCharts(view, axis, look, chosen);
  charts.redraw();
  chosen.addEventListener("change", () => charts.redraw());

  const chooseAxis = (/** @type {number} */ index) => {
    const { viewport, pyramid, body, buttons } = charts;
    if (axes[index] === viewport.axis) return;
    const [from, to] = pyramid.translate(viewport, new Pyramid(view, axes[index])).map(Math.round);
    const zoom = viewport.isZoomed ? `${Math.min(from, to)}..${Math.max(from + 1, to)}` : null;
    choices.set({ axis: axes[index], zoom });
    charts = poolCharts(view, axes[index], look, chosen);
    body.replaceWith(charts.body);
    buttons.replaceWith(charts.buttons);
    charts.redraw();
  };
  const chooseScale = (/** @type {number} */ index) => {
    look.log = index === 1;
    choices.set({ requests: look.log ? "log" : "linear" });
    charts.redraw();
  };
  const chooseSamples = (/** @type {number} */ index) => {
    look.samples = index === 0;
    choices.set({ samples: look.samples ? "shown" : "hidden" });
    charts.redraw();
  };
  const controls = el(
    "div",
    { class: "controls" },
    axes.length > 1 && choice("Along", ["Events", "Time"], axes.indexOf(axis), chooseAxis),
    choice("Requests", ["Linear", "Log"], Number(look.log), chooseScale),
    view.charts.some((chart) => chart.samples.length > 0) &&
      choice("Samples", ["Shown", "Hidden"], look.samples ? 0 : 1, chooseSamples),
    charts.buttons,
  );
  const title = view.resident ? `Pool ${view.pool} over the run` : "Over the run";
  return section("timeline", title, controls, charts.body);
}
