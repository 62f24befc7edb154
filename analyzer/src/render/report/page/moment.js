// The section on one moment: its holders, flame graph, map and block tables.

import { choice, el, note, section } from "./dom.js";
import { flameGraph } from "./flame.js";
import {
  capitalized,
  count,
  counted,
  frameText,
  hex,
  percent,
  roundSize,
  sentence,
  size,
} from "./format.js";
import { fragmentationMap } from "./map.js";
import { table } from "./table.js";

/** @import { Source } from "./data.js" */
/** @import { Choices } from "./timeline.js" */

/** The site's name, which unfolds to its largest stack. @param {Site} site */
export function siteCell(site) {
  if (site.frames.length < 2) return site.name;
  const details = el("details", {}, el("summary", {}, site.name));
  const unfold = () => details.append(el("pre", {}, site.frames.map(frameText).join("\n")));
  details.addEventListener("toggle", unfold, { once: true });
  return details;
}

/** @param {Blocks} blocks */
function figures(blocks) {
  /** @type {[string, Maybe, (value: number) => string, string][]} */
  const all = [
    ["Failed request", blocks.failed_request_bytes, size, ""],
    ["Allocated", blocks.allocated_bytes, size, "in live blocks"],
    ["Pending free", blocks.pending_bytes || null, size, "freed, not yet reusable"],
    ["Reserved", blocks.reserved_bytes, size, "taken from the system"],
    ["Free", blocks.free_bytes, size, "inside what is reserved"],
    ["Largest free block", blocks.largest_free_bytes, size, ""],
    ["Idle share", blocks.idle_share, percent, "of what is reserved"],
    ["Fragmentation", blocks.fragmentation, percent, "1 − largest / free"],
  ];
  const tiles = all.map(([name, value, format, meaning]) => {
    if (value === null) return null;
    const title = format === size ? `${count(value)} B` : "";
    const about = blocks.free_is_estimated && /^(Free|Largest|Frag)/.test(name) ? "≈ " : "";
    return el(
      "div",
      { title },
      el("span", { class: "note" }, name),
      el("b", {}, about + format(value)),
      meaning && el("small", { class: "note" }, meaning),
    );
  });
  return el("div", { class: "figures" }, ...tiles);
}

/** @param {MomentView["top"]} top */
function holders(top) {
  const title = top.by === "site" ? "Holders, by call site" : "Live blocks, by size";
  const grid = table(
    "holders",
    top.estimated ? `${title} (estimated)` : title,
    top.sites,
    [
      { name: "Holds", kind: "bytes", value: (site) => site.bytes },
      { name: "± Error", kind: "bytes", value: (site) => site.error_bytes || null },
      {
        name: "Share",
        kind: "share",
        value: (site) => site.bytes / Math.max(1, top.allocated_bytes),
      },
      { name: "Blocks", kind: "count", value: (site) => site.blocks },
      {
        name: top.by === "site" ? "Call site" : "Size",
        kind: "long",
        value: (site) => site.name,
        show: siteCell,
      },
    ],
    { search: (site) => [site.name, ...site.frames.map(frameText)].join("\n") },
  );
  const rest = `${size(top.other_bytes)} more is in ${counted(top.other_sites, "smaller row")}, which \`poolscope top\` lists.`;
  return [grid, top.other_sites > 0 && note(rest)];
}

/** @param {SizeRange} range */
const rangeName = ({ from_bytes: from, to_bytes: to }) =>
  to === null ? `${roundSize(from)} and more` : `${roundSize(from)} to ${roundSize(to)}`;

/** @param {Blocks} blocks */
function blockTables(blocks) {
  const parts = table("parts", "Blocks in each part of the pool", blocks.parts, [
    { name: "Part", value: (part) => part.name },
    { name: "Segments", kind: "count", value: (part) => part.segments },
    { name: "Used blocks", kind: "count", value: (part) => part.used_blocks },
    { name: "Free blocks", kind: "count", value: (part) => part.free_blocks },
    { name: "Total", kind: "bytes", value: (part) => part.total_bytes },
    { name: "Used", kind: "bytes", value: (part) => part.used_bytes },
    { name: "Free", kind: "bytes", value: (part) => part.free_bytes },
    { name: "Largest used", kind: "bytes", value: (part) => part.largest_used_bytes },
    { name: "Largest free", kind: "bytes", value: (part) => part.largest_free_bytes },
  ]);
  const ranges = blocks.distribution.filter((range) => range.used_blocks || range.free_blocks);
  const sizes = table("sizes", "Blocks by size", ranges, [
    { name: "Block size", kind: "bytes", value: (range) => range.from_bytes, show: rangeName },
    { name: "Used blocks", kind: "count", value: (range) => range.used_blocks },
    { name: "Used", kind: "bytes", value: (range) => range.used_bytes },
    { name: "Free blocks", kind: "count", value: (range) => range.free_blocks },
    { name: "Free", kind: "bytes", value: (range) => range.free_bytes },
  ]);
  const free = table("free-blocks", "Largest free blocks", blocks.free_blocks ?? [], [
    { name: "Size", kind: "bytes", value: (block) => block.size_bytes },
    { name: "Its segment", kind: "bytes", value: (block) => block.segment_bytes },
    { name: "Address", value: (block) => hex(block.address) },
    { name: "Part", value: (block) => blocks.parts[block.part]?.name ?? null },
  ]);
  const owners = (/** @type {BlockRow[]} */ rows) =>
    [
      ...new Set(
        rows.flatMap(({ site }) =>
          site ? [frameText({ ...site, file: site.file?.split(/[\\/]/).at(-1) ?? null })] : [],
        ),
      ),
    ].join("; ");
  const pins = table("pins", "Live blocks that pin idle memory", blocks.pins ?? [], [
    { name: "Idle", kind: "bytes", value: (pin) => pin.idle_bytes },
    { name: "Pinned by", kind: "bytes", value: (pin) => pin.live_bytes },
    { name: "Address", value: (pin) => hex(pin.address) },
    { name: "Call sites", kind: "long", value: (pin) => owners(pin.blocks) },
  ]);
  return [parts, el("div", { class: "pair" }, sizes, free), pins];
}

/** @param {MomentView} moment */
function momentBody({ top, blocks, flame, map }) {
  return el(
    "div",
    {},
    el("p", { id: "position" }, `At ${blocks.at.description}:`),
    figures(blocks),
    ...[...new Set([...top.remarks, ...blocks.remarks])].map((remark) => note(sentence(remark))),
    ...holders(top),
    flame && flameGraph(flame.calls, top.estimated),
    map && fragmentationMap(map, blocks.failed_request_bytes),
    ...blockTables(blocks),
  );
}

/** @param {View} view @param {Source} source @param {Choices} choices */
export function momentSection({ moments }, source, choices) {
  if (moments.length === 0) return { element: null, pick() {} };
  const [body, buttons, problem] = [
    el("div"),
    el("span"),
    el("p", { class: "alarm", role: "alert" }),
  ];
  const names = moments.map(({ name }) => capitalized(name.replace(/^the /, "")));
  const show = (/** @type {MomentView} */ moment) => {
    choices.moment = moment.name;
    problem.textContent = "";
    body.replaceChildren(momentBody(moment));
  };
  const offer = (/** @type {MomentView} */ moment) => {
    buttons.replaceChildren(
      choice("Moment", names, moments.indexOf(moment), (index) => show(moments[index])),
    );
    show(moment);
  };
  const named = (/** @type {string | null} */ name) =>
    moments.find((moment) => moment.name === name);
  offer(
    named(choices.moment) ??
      moments.findLast((moment) => moment.is_failure) ??
      named("the peak") ??
      moments[0],
  );

  let latest = "";
  const pick = async (/** @type {string} */ at) => {
    latest = at;
    try {
      const moment = await source.moment(at);
      if (at === latest) offer(moment);
    } catch (error) {
      problem.textContent = sentence(/** @type {Error} */ (error).message);
    }
  };
  const field = el("input", {
    type: "text",
    "aria-label": "Another moment",
    placeholder: "1204, 1.5s, step:7",
  });
  const form = el("form", { class: "choice" }, field, el("button", {}, "Show"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    pick(field.value.trim());
  });
  const controls = el("div", { class: "controls" }, buttons, source.isServed && form);
  return { element: section("moment", "Who holds the memory", controls, problem, body), pick };
}
