// The table of holders, in which each call site unfolds to the ways it was reached, and their flame graph.

import { choices, fold } from "./choices.js";
import { button, el, note } from "./dom.js";
import { flameGraph } from "./flame.js";
import { count, counted, exactSize, percent, size } from "./format.js";
import { searchIn, table } from "./table.js";

/**
 * What holders are ranked by.
 * @typedef {object} Measure
 * @property {string} meaning
 * @property {(amount: number) => string} short
 * @property {(amount: number) => string} exact
 */

/** @type {Measure} */
export const BYTES = { meaning: "live memory", short: size, exact: exactSize };

/** An unfolded holder begins with this many of its paths. */
const FIRST_PATHS = 4;

/** The program's own calls, innermost first, with the user's line in bold.
 * @param {Calls} calls @param {Path} path @param {string} heading @param {string} key */
function pathBlock({ frames }, path, heading, key) {
  const wanted = searchIn("holders");
  const line = (/** @type {number} */ frame, /** @type {number} */ form) => {
    const isFound = wanted && frames[frame].some((text) => text.toLowerCase().includes(wanted));
    const text = isFound ? el("mark", {}, frames[frame][form]) : frames[frame][form];
    return el(frame === path.own ? "b" : "span", {}, text, "\n");
  };
  const lines = (/** @type {number[]} */ all, /** @type {number} */ form) =>
    el("pre", {}, ...all.map((frame) => line(frame, form)), path.truncated && "…");
  const whose = path.stacks > 1 ? ` of the largest of its ${count(path.stacks)} stacks` : "";
  return el(
    "div",
    { class: "path" },
    el("p", { class: "note" }, heading),
    lines(path.calls, 0),
    path.frames.length > 0 &&
      fold(key, [`All ${counted(path.frames.length, "frame")}${whose}`], () => [
        lines(path.frames, 1),
      ]),
  );
}

/** A site's name, which unfolds to the paths that lead to it.
 * @param {string} list The table's name. @param {{ name: string }} site @param {Calls | null} calls
 * @param {number} row @param {(path: Path, index: number) => string} describe */
export function siteCell(list, site, calls, row, describe) {
  const { paths = [], other_paths: others = 0 } = calls?.rows[row] ?? {};
  if (!calls || paths.length === 0) return site.name;
  const key = `${list} ${site.name}`;
  const all = paths.length + others;
  const heading = [
    site.name,
    all > 1 ? el("span", { class: "note" }, ` · ${count(all)} paths`) : "",
  ];
  return fold(key, heading, () => {
    const wanted = searchIn("holders");
    const isFound = (/** @type {Path} */ path) =>
      wanted && path.calls.some((frame) => calls.frames[frame][0].toLowerCase().includes(wanted));
    const body = el("div");
    const fill = () => {
      const isWhole = choices.small.has(`${key} whole`);
      const shown = paths.flatMap((path, index) =>
        isWhole || index < FIRST_PATHS || isFound(path)
          ? [pathBlock(calls, path, describe(path, index), `${key} ${index}`)]
          : [],
      );
      const showAll = () => {
        choices.small.set(`${key} whole`, "");
        fill();
      };
      const hidden = paths.length - shown.length;
      body.replaceChildren(
        ...shown,
        hidden > 0
          ? button(`Show ${counted(hidden, "more path")}`, showAll)
          : others > 0
            ? note(`\`poolscope top --by stack\` lists ${counted(others, "smaller path")} too.`)
            : "",
      );
    };
    fill();
    return [body];
  });
}

/** A table's search, which looks at every frame of each row, and marks the flame graph too.
 * @param {Calls | null} calls @param {ReturnType<typeof flameGraph> | null} graph */
export function searchOf(calls, graph) {
  const frames = calls?.frames.map((texts) => texts.join("\n").toLowerCase()) ?? [];
  return (/** @type {string} */ wanted) => {
    graph?.highlight(wanted);
    const isFound = frames.map((text) => text.includes(wanted));
    return (/** @type {{ site: { name: string }, row: number }} */ { site, row }) =>
      site.name.toLowerCase().includes(wanted) ||
      (calls?.rows[row].frames.some((frame) => isFound[frame]) ?? false);
  };
}

/** @param {Holders} holders @param {string[]} about What a download is of. */
export function holdersOf({ top, calls, flame }, about) {
  const isBySite = top.by === "site";
  const title = isBySite ? "Holders, by call site" : "Live blocks, by size";
  const graph = flame && flameGraph(flame.calls, BYTES, top.estimated);
  const rows = top.sites.map((site, row) => ({ site, row }));
  const describe = (/** @type {Site} */ site) => (/** @type {Path} */ path) =>
    `${top.estimated ? "About " : ""}${size(path.amount)}, ` +
    `${percent(path.amount / Math.max(1, site.bytes))} of this row, came this way:`;
  const grid = table(
    "holders",
    top.estimated ? `${title} (estimated)` : title,
    rows,
    [
      { name: "Holds", kind: "bytes", value: ({ site }) => site.bytes },
      { name: "± Error", kind: "bytes", value: ({ site }) => site.error_bytes || null },
      {
        name: "Share",
        kind: "share",
        value: ({ site }) => site.bytes / Math.max(1, top.allocated_bytes),
      },
      { name: "Blocks", kind: "count", value: ({ site }) => site.blocks },
      {
        name: isBySite ? "Call site" : "Size",
        kind: "long",
        value: ({ site }) => site.name,
        show: ({ site, row }) => siteCell("holders", site, calls, row, describe(site)),
      },
    ],
    { search: searchOf(calls, graph), about },
  );
  const rest =
    `${size(top.other_bytes)} more is in ${counted(top.other_sites, "smaller row")}, which the ` +
    "search does not cover. `poolscope top` lists them.";
  return [grid, top.other_sites > 0 && note(rest), graph?.element];
}
