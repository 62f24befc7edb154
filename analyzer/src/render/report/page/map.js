// The fragmentation map: segments wrapped like text, with each block's owner on hover.

import { el, keepDrawn, legend, note, penOf, theme } from "./dom.js";
import { count, counted, exactSize, hex, size } from "./format.js";
import { hideTipOf, showTip } from "./tip.js";

const BAR_HEIGHT = 18;
const LINE_HEIGHT = 29;
/** A live block can be pointed at from this many pixels away, if it is narrower than that. */
const NEAR_PIXELS = 4;
const BAR_GAP = 4;
/** The bytes fill about this many lines. */
const MAP_LINES = 10;
/** A part whose segments would be narrower than this, on average, is enlarged. */
const LEAST_BAR_WIDTH = 30;

/** @typedef {{x: number, y: number, width: number}} Box */
/** @typedef {{cell: Cell, address: number, barBytes: number, boxes: Box[], pin: number}} Placed
 * `pin` is an index into the pins, or -1. */

/** @param {{size_bytes: number}[]} cells */
const bytesOf = (cells) => cells.reduce((total, cell) => total + cell.size_bytes, 0);

/** The pin that a cell's live blocks belong to, or -1.
 * @param {Pin[]} pins @param {Cell} cell @param {number} address */
function pinOf(pins, cell, address) {
  const overlaps = (/** @type {Pin} */ pin) =>
    address < pin.address + pin.idle_bytes + pin.live_bytes &&
    pin.address < address + cell.size_bytes;
  return cell.state === "used" ? pins.findIndex(overlaps) : -1;
}

/** @param {OwnedMap} map @param {Pin[]} pins @param {number} width */
function layOut(map, pins, width) {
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
    [x, y] = [0, y + 28];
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
        const boxes = advance(cell.size_bytes * scale);
        placed.push({ cell, address, barBytes, boxes, pin: pinOf(pins, cell, address) });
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

/** The index of the cell under the pointer, or -1. A narrow live block nearby goes before the cell
 * that is exactly there, and a pin before other narrow ones.
 * @param {Placed[]} placed @param {number} pointerX @param {number} pointerY */
function cellAt(placed, pointerX, pointerY) {
  let [best, least] = [-1, Infinity];
  for (const [index, { cell, boxes, pin }] of placed.entries()) {
    for (const { x, y, width } of boxes) {
      // The mark of a pin stands above its bar.
      if (pointerY < y - (pin < 0 ? 0 : LINE_HEIGHT - BAR_HEIGHT) || pointerY > y + BAR_HEIGHT)
        continue;
      const distance = Math.max(0, x - pointerX, pointerX - x - width);
      const isNarrow = cell.state !== "free" && width < NEAR_PIXELS;
      if (distance > (isNarrow ? NEAR_PIXELS : 0)) continue;
      const cost = distance + (NEAR_PIXELS + 1) * (isNarrow ? Number(pin < 0) : 2);
      if (cost < least) [best, least] = [index, cost];
    }
  }
  return best;
}

/** @param {OwnedMap} map @param {Pin[]} pins @param {Placed} placed */
function readCell(map, pins, { cell, address, barBytes, pin }) {
  const pinned =
    pin < 0
      ? []
      : [`Pin ${pin + 1}: it keeps ${size(pins[pin].idle_bytes)} of idle memory reserved`];
  const owner = cell.site === null ? "no stack was recorded" : map.sites[cell.site];
  const states = {
    used: "Used",
    pending: "Pending free",
    free: map.has_segments ? "Free" : "No known live block",
  };
  const place = `At ${hex(address)}${map.has_segments ? `, in a segment of ${size(barBytes)}` : ""}`;
  if (cell.blocks > 1) {
    const live = `${counted(cell.blocks, "small block")} and gaps: ${size(cell.size_bytes - cell.free_bytes)} live of ${size(cell.size_bytes)}`;
    return [live, `Owner of the largest: ${owner}`, place, ...pinned];
  }
  const what = `${states[cell.state]}: ${exactSize(cell.size_bytes)}`;
  return cell.state === "free" ? [what, place] : [what, `Owner: ${owner}`, place, ...pinned];
}

/** Marks each pinning block, and numbers the marks that have room.
 * @param {CanvasRenderingContext2D} pen @param {Placed[]} placed @param {number} right */
function drawPins(pen, placed, right) {
  pen.save();
  [pen.fillStyle, pen.font] = [theme("pending"), "bold 10px system-ui, sans-serif"];
  let taken = { x: 0, y: -1, pin: -1 };
  for (const { boxes, pin } of placed.filter((own) => own.pin >= 0)) {
    const [x, y] = [boxes[0].x + boxes[0].width / 2, boxes[0].y];
    pen.fill(new Path2D(`M${x} ${y}l-4 -8h8z`));
    if (pin === taken.pin || (y === taken.y && x < taken.x)) continue;
    const { width } = pen.measureText(`${pin + 1}`);
    pen.fillText(`${pin + 1}`, x + 5 + width < right ? x + 5 : x - 5 - width, y - 5);
    taken = { x: x + 10 + width, y, pin };
  }
  pen.restore();
}

/** @param {OwnedMap} map @param {Pin[]} pins @param {Maybe} failedBytes
 * @param {(pin: number) => void} choosePin Called when the reader clicks a pin. */
export function fragmentationMap(map, pins, failedBytes, choosePin) {
  const name = "Map of blocks. The arrow keys go from block to block.";
  const canvas = el("canvas", { tabindex: "0", role: "application", "aria-label": name });
  let [layout, chosen] = [layOut(map, pins, 1000), -1];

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
          Math.max(1, width > 4 ? width - 1 : width),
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
    drawPins(pen, layout.placed, canvas.clientWidth - 2);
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
    if (index < 0) hideTipOf(canvas);
    return layout.placed[index];
  };
  const onPointer = (/** @type {PointerEvent} */ { offsetX, offsetY, clientX, clientY }) => {
    const placed = choose(cellAt(layout.placed, offsetX - 1, offsetY));
    canvas.style.cursor = placed?.pin >= 0 ? "pointer" : "";
    if (placed) showTip(canvas, readCell(map, pins, placed), clientX, clientY);
  };
  const pointAt = (/** @type {number} */ index) => {
    const placed = choose(index);
    if (!placed) return;
    const [{ x, y }, { left, top }] = [placed.boxes[0], canvas.getBoundingClientRect()];
    showTip(canvas, readCell(map, pins, placed), left + x, top + y + BAR_HEIGHT);
  };
  const openPin = () => layout.placed[chosen]?.pin >= 0 && choosePin(layout.placed[chosen].pin);
  /** Scrolls to the block at this address, and points at it. @param {number} wanted */
  const show = (wanted) => {
    const index = layout.placed.findIndex(
      ({ address, cell }) => address <= wanted && wanted < address + cell.size_bytes,
    );
    const y = canvas.getBoundingClientRect().top + (layout.placed[index]?.boxes[0].y ?? 0);
    if (y < innerHeight / 6) scrollBy(0, y - innerHeight / 3);
    canvas.focus({ preventScroll: true });
    pointAt(index);
  };
  keepDrawn(canvas, () => {
    layout = layOut(map, pins, Math.max(100, canvas.clientWidth - 2));
    draw();
  });
  canvas.addEventListener("pointermove", onPointer);
  canvas.addEventListener("pointerdown", onPointer);
  canvas.addEventListener("click", openPin);
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || choose(-1));
  canvas.addEventListener("blur", () => choose(-1));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -20, ArrowDown: 20 }[event.key];
    if (event.key === "Enter") openPin();
    if (!step) return;
    event.preventDefault();
    pointAt(Math.max(0, Math.min(chosen + step, layout.placed.length - 1)));
  });

  /** @type {[string, string, string][]} */
  const entries = [
    ["■", "allocated", "Used"],
    ["□", "faint", map.has_segments ? "Free" : "No known live block"],
  ];
  if (layout.placed.some(({ cell }) => cell.state === "pending"))
    entries.push(["▤", "pending", "Freed, not yet reusable"]);
  if (pins.length > 0) entries.push(["▼", "pending", "Pins idle memory (click for its row below)"]);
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
  const element = el(
    "div",
    { id: "map" },
    el("h3", {}, "Fragmentation map"),
    note(remarks.join(" ")),
    legend(entries),
    canvas,
  );
  return { element, show };
}
