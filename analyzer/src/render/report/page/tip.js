// The tooltip. It goes when Escape is pressed, and when what it describes scrolls away.

import { byId } from "./dom.js";

/** What the tooltip describes, where that was in the window, and when it was last shown.
 * @type {{element: Element, top: number, left: number, since: number} | null} */
let described = null;

/** @param {Element} element @param {string[]} lines
 * @param {number} x @param {number} y In the window. */
export function showTip(element, lines, x, y) {
  const tip = byId("tip");
  const { top, left } = element.getBoundingClientRect();
  described = { element, top, left, since: performance.now() };
  tip.textContent = lines.join("\n");
  tip.hidden = lines.length === 0;
  tip.style.left = "0";
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(4, x + 16 + width < innerWidth ? x + 16 : x - 16 - width)}px`;
  tip.style.top = `${Math.max(4, Math.min(y + 16, innerHeight - height - 4))}px`;
}

export function hideTip() {
  byId("tip").hidden = true;
  described = null;
}

/** Leaves another element's tooltip, as when a scroll by keyboard takes this one from under the pointer.
 * @param {Element} element */
export function hideTipOf(element) {
  if (described?.element === element) hideTip();
}

/** How many milliseconds ago the tooltip last changed. Infinite if none is shown. */
export const tipAge = () => (described ? performance.now() - described.since : Infinity);

addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener(
  "scroll",
  () => {
    // A scroll is reported a frame late, so it may be older than the tooltip.
    const box = described?.element.getBoundingClientRect();
    if (box?.top !== described?.top || box?.left !== described?.left) hideTip();
  },
  { capture: true },
);
