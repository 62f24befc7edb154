// The flame graph: each call is a button as wide as the memory that it and its callees hold.

import { choices } from "./choices.js";
import { button, el, note } from "./dom.js";
import { percent } from "./format.js";
import { hideTipOf, showTip } from "./tip.js";

/** @import { Measure } from "./holders.js" */

const CALL_HEIGHT = 22;
const LEAST_CALL_SHARE = 0.002;

/** @param {[number, string, number][]} list */
function placeCalls(list) {
  const [next, path] = [[0], [""]];
  return list.map(([depth, name, bytes]) => {
    const start = next[depth];
    [next[depth], next[depth + 1]] = [start + bytes, start];
    path.splice(depth, Infinity, name);
    return { depth, name, bytes, start, path: path.join("\n") };
  });
}

/** @param {string} name */
const hueOf = (name) => 10 + [...name].reduce((hash, c) => (hash * 31 + c.charCodeAt(0)) % 45, 0);

/** @param {[number, string, number][]} list @param {Measure} measure @param {boolean} estimated */
export function flameGraph(list, measure, estimated) {
  let wanted = "";
  const mark = () => {
    for (const call of graph.querySelectorAll("button"))
      call.classList.toggle("unmatched", !call.name.toLowerCase().includes(wanted));
  };
  const calls = placeCalls(list);
  const graph = el("div", { class: "flame" });
  /** @param {typeof calls[0]} focus */
  const zoomTo = (focus) => {
    choices.small.set("flame", focus.path);
    const shown = calls.flatMap((call) => {
      const from = Math.max(0, (call.start - focus.start) / focus.bytes);
      const to = Math.min(1, (call.start + call.bytes - focus.start) / focus.bytes);
      return to - from >= LEAST_CALL_SHARE ? [{ call, from, to }] : [];
    });
    const elements = shown.map(({ call, from, to }) => {
      const amount = estimated ? `about ${measure.short(call.bytes)}` : measure.exact(call.bytes);
      const lines = [call.name, `${amount}, ${percent(call.bytes / calls[0].bytes)}`];
      const style =
        `left: ${from * 100}%; width: ${(to - from) * 100}%; top: ${call.depth * CALL_HEIGHT}px; ` +
        `background: hsl(${hueOf(call.name)} 75% var(--tint))`;
      const label =
        to - from > 0.02
          ? `${call.name} · ${estimated ? "~" : ""}${measure.short(call.bytes)}`
          : "";
      const element = button(label, () => zoomTo(call)?.focus(), {
        style,
        name: call.name,
        "aria-label": lines.join(": "),
        tabindex: call === focus ? "0" : "-1",
      });
      element.addEventListener("pointermove", (event) =>
        showTip(element, lines, event.clientX, event.clientY),
      );
      element.addEventListener("focus", () => {
        const { left, bottom } = element.getBoundingClientRect();
        showTip(element, lines, left, bottom);
      });
      element.addEventListener("pointerleave", () => hideTipOf(element));
      element.addEventListener("blur", () => hideTipOf(element));
      return element;
    });
    const depth = shown.reduce((most, { call }) => Math.max(most, call.depth), 0);
    graph.style.height = `${(depth + 1) * CALL_HEIGHT}px`;
    graph.replaceChildren(...elements);
    mark();
    return elements[shown.findIndex(({ call }) => call === focus)];
  };
  // One stop for the Tab key, however many calls there are.
  graph.addEventListener("keydown", (event) => {
    const own = /** @type {HTMLElement} */ (event.target);
    const [before, after] = [own.previousElementSibling, own.nextElementSibling];
    const next = { ArrowLeft: before, ArrowUp: before, ArrowRight: after, ArrowDown: after }[
      event.key
    ];
    if (!(next instanceof HTMLElement)) return;
    event.preventDefault();
    next.scrollIntoView({ block: "nearest" });
    next.focus();
  });
  zoomTo(calls.find((call) => call.path === choices.small.get("flame")) ?? calls[0]);
  const element = el(
    "div",
    { id: "flame" },
    el("h3", {}, "Flame graph"),
    note(
      `Callers are above what they call, and width is ${measure.meaning}. ` +
        "Click a call to widen it. The arrow keys go from call to call.",
    ),
    el("div", { class: "scroll" }, graph),
  );
  /** Greys the calls whose names do not hold this text. @param {string} text In lower case. */
  const highlight = (text) => {
    wanted = text;
    mark();
  };
  return { element, highlight };
}
