// Chooses the level of the pyramid that suits a viewport, and gives all levels one shape.

import { lastAtOrBefore } from "./viewport.js";

/** @import { Viewport } from "./viewport.js" */
/** @typedef {{least: Maybe[], most: Maybe[], last: Maybe[]}} Curve */

/**
 * A pool's totals after each of a row of entries: single events, or slices of many.
 * @typedef {object} Track
 * @property {number[]} x Rising.
 * @property {number[]} xEnd Where each entry ends.
 * @property {number[]} firstSeq
 * @property {number[]} lastSeq
 * @property {Curve} allocated
 * @property {Curve} reserved
 * @property {Events | null} events
 * @property {Maybe[]} timeUs Of single events.
 */

/** How many entries are shown on each side of a moment. */
const AROUND = 100;

/** @param {Maybe[]} differences */
function totals(differences) {
  let total = 0;
  return differences.map((difference) => {
    total += difference ?? 0;
    return difference === null ? null : total;
  });
}

/** Times of different threads can run backward a little. @param {Maybe[]} xs */
export function rising(xs) {
  let highest = xs.find((x) => x !== null) ?? 0;
  return xs.map((x) => {
    highest = Math.max(highest, x ?? 0);
    return highest;
  });
}

/** @param {Events} events @param {Axis} axis @returns {Track} */
function trackOfEvents(events, axis) {
  const [seq, timeUs] = [rising(totals(events.seq)), totals(events.time_us)];
  const curve = (/** @type {Maybe[]} */ last) => ({ least: last, most: last, last });
  const [allocated, reserved] = [events.allocated_bytes, events.reserved_bytes]
    .map(totals)
    .map(curve);
  const x = axis === "seq" ? seq : rising(timeUs);
  return { x, xEnd: x, firstSeq: seq, lastSeq: seq, allocated, reserved, events, timeUs };
}

/** @param {Chart} chart @returns {Track} */
function trackOfChart({ slices }) {
  const curve = (/** @type {"allocated" | "reserved"} */ name) => ({
    least: slices.map((slice) => slice[name]?.least_bytes ?? null),
    most: slices.map((slice) => slice[name]?.most_bytes ?? null),
    last: slices.map((slice) => slice[name]?.last_bytes ?? null),
  });
  return {
    x: rising(slices.map((slice) => slice.x[0])),
    xEnd: slices.map((slice) => slice.x[1]),
    firstSeq: slices.map((slice) => slice.seqs.start),
    lastSeq: slices.map((slice) => slice.seqs.end - 1),
    allocated: curve("allocated"),
    reserved: curve("reserved"),
    events: null,
    timeUs: [],
  };
}

/** A running process's chart, with the stretches that were added to it since.
 * @param {Chart} chart @param {Chart[]} later @returns {Chart} */
function joinCharts(chart, later) {
  const parts = [chart, ...later.filter((own) => own.timeline.axis === chart.timeline.axis)];
  if (parts.length === 1) return chart;
  const sizes = parts.flatMap((part) => part.request_range_bytes ?? []);
  const [peak = null] = parts.flatMap((part) => part.peak ?? []).sort((a, b) => b.bytes - a.bytes);
  const marks = parts.map((part) => part.landmarks);
  // A phase that was open at the end of one stretch comes again in the next.
  const bands = marks.flatMap((own) => own.bands);
  const bandsByStart = new Map(bands.map((own) => [`${own.from} ${own.name} ${own.depth}`, own]));
  const pointsOf = (/** @type {Line} */ { name }) =>
    parts.flatMap((part) => part.samples.find((line) => line.name === name)?.points ?? []);
  return {
    ...chart,
    parts,
    peak,
    timeline: { ...chart.timeline, to: Math.max(...parts.map((part) => part.timeline.to)) },
    request_range_bytes: sizes.length > 0 ? [Math.min(...sizes), Math.max(...sizes)] : null,
    slices: parts.flatMap((part) => part.slices),
    samples: chart.samples.map((line) => ({
      ...line,
      points: pointsOf(line).sort((a, b) => a[0] - b[0]),
    })),
    landmarks: {
      ...chart.landmarks,
      bands: [...bandsByStart.values()],
      marks: marks.flatMap((own) => own.marks),
      holes: marks.flatMap((own) => own.holes),
    },
  };
}

export class Pyramid {
  /** @param {Zoom} zoom @param {Axis} axis */
  constructor(zoom, axis) {
    const charts = zoom.charts
      .filter((chart) => chart.timeline.axis === axis)
      .map((chart) => joinCharts(chart, zoom.later));
    this.levels = charts.map((chart) => ({ chart, track: trackOfChart(chart) }));
    this.stretches = zoom.events.filter((e) => e.seq.length > 0).map((e) => trackOfEvents(e, axis));
    /** The coarsest. */
    this.chart = charts[0];
    /** @type {{from: number, to: number, pyramid: Pyramid} | null} What the server last sent. */
    this.window = null;
  }

  /** The finest track that covers the viewport, and the chart whose landmarks go with it.
   * @param {Viewport} viewport @returns {{chart: Chart, track: Track}} */
  at(viewport) {
    const { window, levels } = this;
    if (window && window.from <= viewport.from && viewport.to <= window.to) {
      const [{ chart, track }] = window.pyramid.levels;
      return { chart, track: window.pyramid.stretches[0] ?? track };
    }
    const { chart, track } = levels[viewport.isZoomed ? levels.length - 1 : 0];
    const covers = (/** @type {Track} */ own) =>
      (own.x[0] <= viewport.from || own.firstSeq[0] <= track.firstSeq[0]) &&
      (viewport.to <= own.x[own.x.length - 1] ||
        own.lastSeq[own.x.length - 1] >= track.lastSeq[track.x.length - 1]);
    return { chart, track: this.stretches.find(covers) ?? track };
  }

  /** The finest track that holds an event. @param {number} seq */
  holding(seq) {
    const holds = (/** @type {Track} */ own) =>
      own.firstSeq[0] <= seq && seq <= own.lastSeq[own.x.length - 1];
    const near = this.window?.pyramid;
    const tracks = [...this.stretches, ...(near ? [...near.stretches, near.levels[0].track] : [])];
    return tracks.find(holds) ?? this.levels[this.levels.length - 1].track;
  }

  /** Where an event is on the axis. Inside a summary, its time is an estimate. @param {number} seq */
  placeOf(seq) {
    if (this.chart.timeline.axis === "seq") return seq;
    const { x, xEnd, firstSeq, lastSeq } = this.holding(seq);
    const at = Math.max(0, lastAtOrBefore(firstSeq, seq));
    const share = Math.min(
      1,
      Math.max(0, seq - firstSeq[at]) / Math.max(1, lastSeq[at] - firstSeq[at]),
    );
    return x[at] + (xEnd[at] - x[at]) * share || 0;
  }

  /** The same stretch of the run, on the axis of `other`.
   * @param {Viewport} viewport @param {Pyramid} other */
  translate(viewport, other) {
    const { x, firstSeq, lastSeq, timeUs, events } = this.at(viewport).track;
    const { from, to } = viewport;
    const [first, last] = [lastAtOrBefore(x, from - 1) + 1, Math.max(0, lastAtOrBefore(x, to))];
    if (viewport.axis === "time") return [firstSeq[first] ?? lastSeq[last], lastSeq[last]];
    const place = (/** @type {number} */ at, /** @type {number} */ seq) =>
      (events && timeUs[at]) ?? other.placeOf(seq);
    return [place(first, from), place(last, to)];
  }

  /** The stretch of the axis around an event. @param {number} seq @returns {[number, number]} */
  around(seq) {
    const { x, firstSeq } = this.holding(seq);
    const at = Math.max(0, lastAtOrBefore(firstSeq, seq));
    return [x[Math.max(0, at - AROUND)] ?? 0, x[Math.min(x.length - 1, at + AROUND)] ?? 0];
  }
}
