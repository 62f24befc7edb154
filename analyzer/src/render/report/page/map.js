// The fragmentation map: segments wrapped like text, with each block's owner on hover.

import { el, hideTip, keepDrawn, legend, note, penOf, showTip, theme } from "./dom.js";
import { count, counted, exactSize, hex, size } from "./format.js";

const BAR_HEIGHT = 18;
const LINE_HEIGHT = 23;
const BAR_GAP = 4;
/** The bytes fill about this many lines. */
const MAP_LINES = 10;
/** A part whose segments would be narrower than this, on average, is enlarged. */
const LEAST_BAR_WIDTH = 30;

/** @typedef {{x: number, y: number, width: number}} Box */
/** @typedef {{cell: Cell, address: number, barBytes: number, boxes: Box[]}} Placed */

/** @param {{size_bytes: number}[]} cells */
const bytesOf = (cells) => cells.reduce((total, cell) => total + cell.size_bytes, 0);

/** @param {OwnedMap} map @param {number} width */
function layOut(map, width) {
  const all = map.sections.flatMap((own) => own.bars.flatMap((bar) => bar.cells));
  const perByte = (width * MAP_LINES) / Math.max(1, bytesOf(all));
  let [x, y] = [0, 0];
  /** @type {Placed[]} */
  const placed = [];
  /** @type {Box[]} */
  const outlines = [];
  const advance = (/** @type {number} */ length) => {
    const boxes = [];
    for (let left = length; left > 1e-6 || boxes.length === 0; ) {
      if (x >= width - 1e-6) [x, y] = [0, y + LINE_HEIGHT];
      const taken = Math.min(left, width - x);
      boxes.push({ x, y, width: taken });
      [x, left] = [x + taken, left - taken];
    }
    return boxes;
  };
  const headings = map.sections.map(({ name, bars }) => {
    const top = y;
    [x, y] = [0, y + 20];
    const bytes = bytesOf(bars.flatMap((bar) => bar.cells));
    const wanted = Math.min(bars.length * LEAST_BAR_WIDTH, width);
    const zoom = Math.max(1, Math.floor(wanted / Math.max(1, bytes) / perByte));
    const scale = perByte * zoom;
    for (const bar of bars) {
      const barBytes = bytesOf(bar.cells);
      if (x > 0 && x + barBytes * scale > width && barBytes * scale < width / 4)
        [x, y] = [0, y + LINE_HEIGHT];
      const start = [x, y];
      outlines.push(...advance(barBytes * scale));
      [x, y] = start;
      let address = bar.address;
      for (const cell of bar.cells) {
        placed.push({ cell, address, barBytes, boxes: advance(cell.size_bytes * scale) });
        address += cell.size_bytes;
      }
      x += BAR_GAP;
    }
    y += LINE_HEIGHT + 4;
    const enlarged = zoom > 1 ? `, enlarged ${count(zoom)} times` : "";
    const text = `${name}: ${counted(bars.length, map.has_segments ? "segment" : "cluster")}, ${size(bytes)}${enlarged}`;
    return { text, top };
  });
  return { placed, outlines, headings, height: y, perByte };
}

/** @param {OwnedMap} map @param {Placed} placed */
function readCell(map, { cell, address, barBytes }) {
  const owner = cell.site === null ? "no stack was recorded" : map.sites[cell.site];
  const states = {
    used: "Used",
    pending: "Pending free",
    free: map.has_segments ? "Free" : "No known live block",
  };
  const place = `At ${hex(address)}${map.has_segments ? `, in a segment of ${size(barBytes)}` : ""}`;
  if (cell.blocks > 1) {
    const live = `${counted(cell.blocks, "small block")} and gaps: ${size(cell.size_bytes - cell.free_bytes)} live of ${size(cell.size_bytes)}`;
    return [live, `Owner of the largest: ${owner}`, place];
  }
  const what = `${states[cell.state]}: ${exactSize(cell.size_bytes)}`;
  return cell.state === "free" ? [what, place] : [what, `Owner: ${owner}`, place];
}

/** @param {OwnedMap} map @param {Maybe} failedBytes */
export function fragmentationMap(map, failedBytes) {
  const name = "Map of blocks. The arrow keys go from block to block.";
  const canvas = el("canvas", { tabindex: "0", role: "application", "aria-label": name });
  let [layout, chosen] = [layOut(map, 1000), -1];

  const draw = () => {
    const pen = penOf(canvas, layout.height + (failedBytes ? 50 : 0));
    const [used, pending, paper, ink, faint] = [
      "allocated",
      "pending",
      "paper",
      "ink",
      "faint",
    ].map(theme);
    pen.translate(1, 0);
    pen.fillStyle = ink;
    for (const { text, top } of layout.headings) pen.fillText(text, 0, top + 10);
    const site = layout.placed[chosen]?.cell.site ?? null;
    for (const { cell, boxes } of layout.placed.filter((own) => own.cell.state !== "free")) {
      // A run of small blocks is filled as high as it is full.
      const height = Math.max(1, BAR_HEIGHT * (1 - cell.free_bytes / Math.max(1, cell.size_bytes)));
      pen.globalAlpha = site === null || site === cell.site ? 1 : 0.4;
      for (const { x, y, width } of boxes) {
        pen.fillStyle = cell.state === "used" ? used : pending;
        pen.fillRect(
          x,
          y + BAR_HEIGHT - height,
          Math.max(0.7, width > 4 ? width - 1 : width),
          height,
        );
        pen.fillStyle = paper;
        if (cell.state === "pending")
          for (const stripe of [4, 8, 12]) pen.fillRect(x, y + stripe, width, 2);
      }
    }
    [pen.globalAlpha, pen.strokeStyle] = [1, faint];
    for (const { x, y, width } of layout.outlines)
      pen.strokeRect(x, y - 0.5, width, BAR_HEIGHT + 1);
    [pen.strokeStyle, pen.lineWidth] = [ink, 2];
    for (const { x, y, width } of layout.placed[chosen]?.boxes ?? [])
      pen.strokeRect(x, y - 1, width, BAR_HEIGHT + 2);
    if (!failedBytes) return;
    const lines = (failedBytes * layout.perByte) / (canvas.clientWidth - 2);
    const scale = lines > 1 ? `${lines.toFixed(1)} lines long` : "to scale";
    pen.fillStyle = theme("alarm");
    pen.fillText(`The failed request, ${size(failedBytes)}, ${scale}`, 0, layout.height + 10);
    pen.fillRect(0, layout.height + 20, Math.max(1, failedBytes * layout.perByte), BAR_HEIGHT);
  };
  const choose = (/** @type {number} */ index) => {
    if (index !== chosen) {
      chosen = index;
      draw();
    }
    if (index < 0) hideTip();
    return layout.placed[index];
  };
  const onPointer = (/** @type {PointerEvent} */ { offsetX, offsetY, clientX, clientY }) => {
    const holds = (/** @type {Box} */ { x, y, width }) =>
      y <= offsetY && offsetY <= y + BAR_HEIGHT && x <= offsetX && offsetX <= x + width + 1;
    const placed = choose(layout.placed.findIndex((own) => own.boxes.some(holds)));
    if (placed) showTip(readCell(map, placed), clientX, clientY);
  };
  keepDrawn(canvas, () => {
    layout = layOut(map, Math.max(100, canvas.clientWidth - 2));
    draw();
  });
  canvas.addEventListener("pointermove", onPointer);
  canvas.addEventListener("pointerdown", onPointer);
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || choose(-1));
  canvas.addEventListener("blur", () => choose(-1));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -20, ArrowDown: 20 }[event.key];
    if (!step) return;
    event.preventDefault();
    const placed = choose(Math.max(0, Math.min(chosen + step, layout.placed.length - 1)));
    const { left, top } = canvas.getBoundingClientRect();
    showTip(readCell(map, placed), left + placed.boxes[0].x, top + placed.boxes[0].y + BAR_HEIGHT);
  });

  /** @type {[string, string, string][]} */
  const entries = [
    ["■", "allocated", "Used"],
    ["□", "faint", map.has_segments ? "Free" : "No known live block"],
  ];
  if (layout.placed.some(({ cell }) => cell.state === "pending"))
    entries.push(["▤", "pending", "Freed, not yet reusable"]);
  const remarks = [
    map.has_segments
      ? "Each outline is a segment taken from the system. A request needs one free stretch inside a segment."
      : "The free blocks are not known, so the space between live blocks may be free or may not be the pool's.",
    "Point at a block for its owner.",
    layout.placed.some(({ cell }) => cell.blocks > 1)
      ? "Runs of small blocks are joined, and filled as high as they are full."
      : "",
    map.omitted_bars ? `${counted(map.omitted_bars, "more segment")} did not fit.` : "",
  ];
  return el(
    "div",
    { id: "map" },
    el("h3", {}, "Fragmentation map"),
    note(remarks.join(" ")),
    legend(entries),
    canvas,
  );
}
