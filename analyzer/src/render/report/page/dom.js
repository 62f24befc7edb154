// Building elements. Text only ever enters the page as text nodes, so it cannot become markup.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** Words in backticks are commands and names. @param {string} text */
export const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));

/** @param {string} text */
export const note = (text) => el("p", { class: "note" }, ...withCode(text));

/** @param {string} id @param {string} title @param {Child[]} children */
export const section = (id, title, ...children) =>
  el("section", { id }, el("h2", {}, title), ...children);

/** @param {string} label @param {() => void} act @param {Record<string, string>} attributes */
export function button(label, act, attributes = {}) {
  const element = el("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", act);
  return element;
}

/** Buttons of which one is pressed.
 * @param {string} label @param {string[]} names @param {number} pressed
 * @param {(index: number) => void} choose */
export function choice(label, names, pressed, choose) {
  const buttons = names.map((name, index) =>
    button(name, () => {
      press(index);
      choose(index);
    }),
  );
  const press = (/** @type {number} */ index) => {
    for (const [own, one] of buttons.entries())
      one.setAttribute("aria-pressed", `${own === index}`);
  };
  press(pressed);
  const attributes = { class: "choice", role: "group", "aria-label": label };
  return el("span", attributes, el("span", { class: "note" }, label), ...buttons);
}

/** @param {[sign: string, color: string, name: string][]} entries Colors are the style's variables. */
export function legend(entries) {
  const entry = (/** @type {string[]} */ [sign, color, name]) =>
    el("span", {}, el("b", { style: `color: var(--${color})`, "aria-hidden": "true" }, sign), name);
  return el("div", { class: "legend" }, ...entries.map(entry));
}

/** A variable of the style. @param {string} name */
export const theme = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Sizes a canvas for the screen, and clears it.
 * @param {HTMLCanvasElement} canvas @param {number} height */
export function penOf(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.max(1, canvas.clientWidth * devicePixelRatio);
  canvas.height = height * devicePixelRatio;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

/** Draws at `drawAllIn`, and again when the canvas's width or the color scheme changes.
 * @param {HTMLCanvasElement} canvas @param {() => void} draw */
export function keepDrawn(canvas, draw) {
  let width = 0;
  const scheme = matchMedia("(prefers-color-scheme: dark)");
  const observer = new ResizeObserver(() => {
    if (!canvas.isConnected) {
      observer.disconnect();
      scheme.removeEventListener("change", draw);
    } else if (canvas.clientWidth !== width) {
      width = canvas.clientWidth;
      requestAnimationFrame(draw);
    }
  });
  observer.observe(canvas);
  scheme.addEventListener("change", draw);
  canvas.addEventListener("draw", () => {
    width = canvas.clientWidth;
    draw();
  });
}

/** Draws new canvases at once, so that none is blank for a frame. @param {Element} element */
export function drawAllIn(element) {
  for (const canvas of element.querySelectorAll("canvas")) canvas.dispatchEvent(new Event("draw"));
}

/** A line to paste into a shell, with a button that copies it.
 * @param {string} text @param {Record<string, string>} attributes */
export function pasteLine(text, attributes = {}) {
  const line = el("pre", { class: "line", tabindex: "0", ...attributes }, text);
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      getSelection()?.selectAllChildren(line);
      copy.textContent = "Press Ctrl+C";
    }
  });
  copy.setAttribute("aria-live", "polite");
  copy.addEventListener("blur", () => copy.replaceChildren("Copy"));
  return el("div", { class: "paste" }, line, copy);
}
