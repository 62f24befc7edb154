// The section of charts over the run, and its controls.

import { Pyramid } from "./detail.js";
import { button, choice, el, legend, note, section } from "./dom.js";
import { count, sentence, size } from "./format.js";
import { flattens, isDense, lineChart, stackedChart } from "./lines.js";
import { capacityOf, entryAt, pairedChart } from "./paired.js";
import { Plot } from "./plot.js";
import { Viewport } from "./viewport.js";

/** @import { Source } from "./data.js" */

/**
 * What the reader has chosen, which outlasts a redrawn page.
 * @typedef {object} Choices
 * @property {Axis} axis
 * @property {boolean | null} log Null until it is chosen.
 * @property {boolean | null} samples Likewise.
 * @property {[number, number] | null} stretch
 * @property {string | null} moment
 */

/** The server is asked once the viewport has rested this long. */
const REST_MS = 120;
const HINT =
  "Drag to zoom, Shift-drag to pan, double-click to reset. On the keyboard: ← → read values, " +
  "+ − zoom, Shift ← → pan, 0 resets.";

/** @param {Viewport} viewport */
function zoomButtons(viewport) {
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

/** @param {Timeline} timeline @param {Choices} choices */
function viewportOf({ axis, from, to }, choices, title = "") {
  const viewport = new Viewport(axis, from, to, title);
  if (choices.stretch) viewport.show(...choices.stretch);
  viewport.addEventListener("move", () => {
    choices.stretch = viewport.isZoomed ? [viewport.from, viewport.to] : null;
  });
  return viewport;
}

/** Says what is shown and how finely, and has the server fill in what is missing.
 * @param {Viewport} viewport @param {Pyramid} pyramid @param {Source} source */
function detailLine(viewport, pyramid, source) {
  const line = el("p", { class: "note", id: "detail", role: "status" });
  let timer = 0;
  const fetchWindow = async () => {
    const { axis, from, to } = viewport;
    const zoom = await source.window(axis, from, to);
    if (from !== viewport.from || to !== viewport.to || zoom.charts.length === 0) return;
    pyramid.window = { from, to, pyramid: new Pyramid(zoom, axis) };
    viewport.dispatchEvent(new Event("move"));
  };
  const update = () => {
    const { from, to, axis } = viewport;
    const { chart, track } = pyramid.at(viewport);
    const shown = `${axis === "seq" ? "Events " : ""}${viewport.label(from)} to ${viewport.label(to)}`;
    const { timeline } = chart;
    const perColumn = Math.ceil((timeline.to - timeline.from + 1) / timeline.columns);
    const grain = axis === "seq" ? `${count(perColumn)} events` : viewport.label(perColumn);
    const more = source.isServed
      ? "Zoom in for single events, where the trace has them."
      : `This file has ${pyramid.stretches.length ? "single events only for some stretches, such as the end" : "no single events"}; ` +
        "poolscope report --serve reaches all that the trace holds.";
    line.textContent = track.events
      ? `${shown}, with every event shown.`
      : `${shown}, summarized: each column of ${grain} or more keeps its lowest and highest total. ${more}`;
    clearTimeout(timer);
    const isAnswered = pyramid.window?.from === from && pyramid.window.to === to;
    if (!source.isServed || track.events || isAnswered || !viewport.isZoomed) return;
    timer = setTimeout(
      () => fetchWindow().catch((error) => line.append(` ${sentence(error.message)}`)),
      REST_MS,
    );
  };
  viewport.addEventListener("move", update);
  update();
  return line;
}

/** Buttons that zoom to the single events around each moment.
 * @param {View} view @param {Viewport} viewport @param {Pyramid} pyramid */
function jumps(view, viewport, pyramid) {
  const jump = (/** @type {string} */ name, /** @type {MomentView | undefined} */ moment) => {
    const seq = (moment?.blocks.at.next_seq ?? 0) - 1;
    return moment && button(name, () => viewport.show(...pyramid.around(seq)));
  };
  return [
    jump(
      "Peak",
      view.moments.find((moment) => moment.name === "the peak"),
    ),
    jump(
      "Failure",
      view.moments.findLast((moment) => moment.is_failure),
    ),
  ].filter((one) => one !== undefined);
}

/** @param {View} view @param {Source} source @param {Choices} choices @param {(at: string) => void} pick */
export function timelineSection(view, source, choices, pick) {
  if (view.lines) {
    const { timeline, lines, landmarks } = view.lines;
    const viewport = viewportOf(timeline, choices, timeline.axis === "seq" ? "Row" : "");
    const controls = el("div", { class: "controls" }, zoomButtons(viewport));
    return section(
      "timeline",
      "Over the run",
      controls,
      lineChart(viewport, lines, landmarks),
      note(HINT),
    );
  }
  const axes = [...new Set(view.charts.map((chart) => chart.timeline.axis))];
  if (axes.length === 0) return null;
  if (!axes.includes(choices.axis)) choices.axis = axes[0];
  const [smallest, largest] = view.charts[0].request_range_bytes ?? [1, 1];
  const look = {
    log: choices.log ?? largest > smallest * 1000,
    samples:
      choices.samples ??
      view.charts[0].samples.some(
        (line) => isDense(line) && !flattens(line, view.charts[0].peak?.bytes ?? 0),
      ),
  };
  const [body, zooming, sampling] = [el("div"), el("span"), el("span")];
  let redraw = () => {};

  const build = () => {
    const pyramid = new Pyramid(view, choices.axis);
    const { chart } = pyramid;
    const viewport = viewportOf(chart.timeline, choices);
    const plot = new Plot(viewport, {
      ...pairedChart(viewport, pyramid, look),
      pick(x) {
        const { track } = pyramid.at(viewport);
        if (source.isServed)
          pick(`seq:${track.lastSeq[entryAt(track, x, viewport.span / plot.width)]}`);
      },
    });
    plot.canvas.id = "paired";
    const key = el("div");
    redraw = () => {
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
      key.replaceChildren(legend(entries));
      if (plot.canvas.isConnected) plot.draw();
    };
    redraw();
    const buttons = zoomButtons(viewport);
    buttons.append(...jumps(view, viewport, pyramid));
    zooming.replaceChildren(buttons);
    const picking = source.isServed
      ? " Click, or press Enter, to see who holds the memory there."
      : "";
    body.replaceChildren(
      key,
      plot.canvas,
      detailLine(viewport, pyramid, source),
      note(HINT + picking),
    );
    if (view.stacked) body.append(stackedChart(viewport, view.stacked));
  };
  build();

  const chooseAxis = (/** @type {number} */ index) => {
    [choices.axis, choices.stretch] = [axes[index], null];
    build();
  };
  const chooseScale = (/** @type {number} */ index) => {
    choices.log = look.log = index === 1;
    redraw();
  };
  const chooseSamples = (/** @type {number} */ index) => {
    choices.samples = look.samples = index === 0;
    redraw();
  };
  if (view.charts.some((chart) => chart.samples.length > 0)) {
    sampling.append(choice("Samples", ["Shown", "Hidden"], look.samples ? 0 : 1, chooseSamples));
  }
  const controls = el(
    "div",
    { class: "controls" },
    axes.length > 1 && choice("Along", ["Events", "Time"], axes.indexOf(choices.axis), chooseAxis),
    choice("Requests", ["Linear", "Log"], Number(look.log), chooseScale),
    sampling.hasChildNodes() && sampling,
    zooming,
  );
  return section("timeline", "Over the run", controls, body);
}
