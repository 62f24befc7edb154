// A pool's blocks at one moment: its figures, and the tables of parts, sizes, free blocks and pins.

import { button, el } from "./dom.js";
import { count, hex, percent, roundSize, size } from "./format.js";
import { fragmentationMap } from "./map.js";
import { table } from "./table.js";

/** @param {Blocks} blocks */
export function figures(blocks) {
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

/** @param {SizeRange} range */
const rangeName = ({ from_bytes: from, to_bytes: to }) =>
  to === null ? `${roundSize(from)} and more` : `${roundSize(from)} to ${roundSize(to)}`;

/** @param {Blocks} blocks @param {string[]} about What a download is of. */
export function blockTables(blocks, about) {
  const parts = table(
    "parts",
    "Blocks in each part of the pool",
    blocks.parts,
    [
      { name: "Part", value: (part) => part.name },
      { name: "Segments", kind: "count", value: (part) => part.segments },
      { name: "Used blocks", kind: "count", value: (part) => part.used_blocks },
      { name: "Free blocks", kind: "count", value: (part) => part.free_blocks },
      { name: "Total", kind: "bytes", value: (part) => part.total_bytes },
      { name: "Used", kind: "bytes", value: (part) => part.used_bytes },
      { name: "Free", kind: "bytes", value: (part) => part.free_bytes },
      { name: "Largest used", kind: "bytes", value: (part) => part.largest_used_bytes },
      { name: "Largest free", kind: "bytes", value: (part) => part.largest_free_bytes },
    ],
    { about },
  );
  const ranges = blocks.distribution.filter((range) => range.used_blocks || range.free_blocks);
  const sizes = table(
    "sizes",
    "Blocks by size",
    ranges,
    [
      { name: "Block size", kind: "bytes", value: (range) => range.from_bytes, show: rangeName },
      { name: "Used blocks", kind: "count", value: (range) => range.used_blocks },
      { name: "Used", kind: "bytes", value: (range) => range.used_bytes },
      { name: "Free blocks", kind: "count", value: (range) => range.free_blocks },
      { name: "Free", kind: "bytes", value: (range) => range.free_bytes },
    ],
    { about },
  );
  const free = table(
    "free-blocks",
    "Largest free blocks",
    blocks.free_blocks ?? [],
    [
      { name: "Size", kind: "bytes", value: (block) => block.size_bytes },
      { name: "Its segment", kind: "bytes", value: (block) => block.segment_bytes },
      { name: "Address", value: (block) => hex(block.address) },
      { name: "Part", value: (block) => blocks.parts[block.part]?.name ?? null },
    ],
    { about },
  );
  return [parts, el("div", { class: "pair" }, sizes, free)];
}

/** The map and the table of pins. A pin that is chosen in one is shown in the other.
 * @param {MomentView} moment @param {string[]} about What a download is of. */
export function mapAndPins({ map, blocks, pin_sites: sites }, about) {
  const pins = blocks.pins ?? [];
  const markRow = (/** @type {number} */ pin) => {
    for (const row of grid?.querySelectorAll("tbody tr") ?? [])
      row.ariaCurrent = row.querySelector(`[data-pin="${pin}"]`) ? "true" : null;
    return grid?.querySelector("[aria-current]");
  };
  const showRow = (/** @type {number} */ pin) => markRow(pin)?.scrollIntoView({ block: "nearest" });
  const picture = map && fragmentationMap(map, pins, blocks.failed_request_bytes, showRow);

  const rows = pins.map((pin, index) => ({ ...pin, index }));
  const stacked = (/** @type {(Node | string)[]} */ lines) =>
    el("div", {}, ...lines.map((line) => el("div", {}, line)));
  const links = (/** @type {typeof rows[0]} */ { blocks, live_blocks: all, index }) => {
    const link = (/** @type {BlockRow} */ { address }) => {
      const show = () => {
        markRow(index);
        picture?.show(address);
      };
      const attributes = { class: "link", title: "Show it in the map", "data-pin": `${index}` };
      return picture ? button(hex(address), show, attributes) : hex(address);
    };
    const more = all > blocks.length ? [`and ${count(all - blocks.length)} more`] : [];
    return stacked([...blocks.map(link), ...more]);
  };
  const grid = table(
    "pins",
    "Live blocks that pin idle memory",
    rows,
    [
      { name: "Pin", kind: "count", value: (pin) => pin.index + 1 },
      { name: "Idle", kind: "bytes", value: (pin) => pin.idle_bytes },
      { name: "Pinned by", kind: "bytes", value: (pin) => pin.live_bytes },
      {
        name: "Block's address",
        value: (pin) => pin.blocks.map((block) => hex(block.address)).join(" "),
        show: links,
      },
      {
        name: "Call site",
        kind: "long",
        value: (pin) => sites[pin.index].join("; "),
        show: (pin) => stacked(sites[pin.index]),
      },
    ],
    { about },
  );
  return [picture?.element, grid];
}
