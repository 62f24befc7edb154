// The sections that poolscope lays out itself, from sentences, tables and charts.

import { bandsChart } from "./bands.js";
import { el, note, pasteLine, section, withCode } from "./dom.js";
import { lineChart } from "./lines.js";
import { table } from "./table.js";
import { zoomButtons } from "./timeline.js";
import { Viewport } from "./viewport.js";

/** @param {PlainTable} plain */
const plainTable = ({ id, title, columns, rows }) =>
  table(
    id,
    title,
    rows,
    columns.map(([name, kind], at) => ({
      name,
      kind: kind === "word" ? undefined : kind,
      value: (row) => row[at] ?? null,
    })),
  );

/** @param {PlainChart} plain @param {string} id Its section's. */
function plainChart({ title, axis, xs, bands }, id) {
  const viewport = new Viewport(axis, xs[0] ?? 0, xs.at(-1) ?? 0).keepAs(`zoom.${id}`);
  const data = {
    xs,
    bands: bands.map(([name, bytes], at) => ({ name, number: at + 1, bytes })),
    estimated: false,
    heading: (/** @type {number} */ at) =>
      `${axis === "seq" ? "After event" : "At"} ${viewport.label(xs[at])}`,
  };
  return el(
    "div",
    {},
    el("h3", {}, title),
    el("div", { class: "controls" }, zoomButtons(viewport)),
    ...bandsChart(title, viewport, () => data, { highest: () => 0 }),
  );
}

/** @param {PlainLines} plain @param {string} id Its section's. */
function plainLines({ title, lines }, id) {
  const times = lines[0].points.map((point) => point[0]);
  const viewport = new Viewport("time", times[0] ?? 0, times.at(-1) ?? 0).keepAs(`zoom.${id}`);
  const heading = (/** @type {number} */ x) => `At ${viewport.label(x)}`;
  return el(
    "div",
    {},
    el("h3", {}, title),
    el("div", { class: "controls" }, zoomButtons(viewport)),
    lineChart(viewport, () => lines, null, heading),
  );
}

/** @param {PlainSection} plain */
export function plainSection({ id, link, title, parts }) {
  const paragraph = (/** @type {string} */ text) => el("p", {}, ...withCode(text));
  const children = parts.map((part) => {
    if (part.kind === "table") return plainTable(part);
    if (part.kind === "stacked") return plainChart(part, id);
    if (part.kind === "lines") return plainLines(part, id);
    return { text: paragraph, note, paste: pasteLine }[part.kind](part.text);
  });
  const element = section(id, title, ...children);
  element.dataset.link = link;
  return element;
}
