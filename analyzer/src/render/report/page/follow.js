// Keeps a served page up to date, and says how fresh it is.

import { el } from "./dom.js";
import { time } from "./format.js";
import { tipAge } from "./tip.js";

const FOLLOW_MS = 2000;
/** A tooltip holds the page still for this long after the pointer has stopped. */
const READING_MS = 15_000;
/** With no answer for this long, the page no longer calls itself live. */
const OVERDUE_MS = 10_000;

export class Follower {
  follows = el("input", { type: "checkbox", id: "follow", checked: "" });
  status = el("span", { id: "freshness" });
  element = el("span", { class: "live" }, el("label", {}, this.follows, "Follow"), this.status);
  updatedAt = new Date();
  /** When the refresh that is under way began. @type {number | null} */
  askedAt = null;
  /** Why the last refresh failed. */
  problem = "";
  isPressing = false;

  /** @param {() => Promise<boolean>} refresh False if the reader kept it from redrawing the page.
   * @param {() => boolean} isRunning */
  constructor(refresh, isRunning) {
    this.refresh = refresh;
    this.isRunning = isRunning;
    for (const name of ["pointerdown", "pointerup", "pointercancel"]) {
      addEventListener(name, (event) => {
        // A list of options swallows the release of the button.
        this.isPressing = name === "pointerdown" && !(event.target instanceof HTMLSelectElement);
      });
    }
    addEventListener("pointermove", (event) => {
      this.isPressing &&= event.buttons > 0;
    });
    this.follows.addEventListener("change", () => this.tell());
    this.tell();
    setInterval(() => this.tell(), 1000);
    setTimeout(() => this.follow(), FOLLOW_MS);
  }

  /** What the reader is doing that a redrawn page would disturb, if anything. */
  get hindrance() {
    if (!this.follows.checked) return "Paused";
    if (this.isPressing || tipAge() < READING_MS) return "Paused while you read a value";
    return getSelection()?.isCollapsed === false ? "Paused while text is selected" : "";
  }

  async follow() {
    const started = performance.now();
    if (!this.hindrance && !document.hidden) {
      this.askedAt = started;
      try {
        const asked = new Date();
        if (await this.refresh()) this.updatedAt = asked;
        this.problem = "";
      } catch (error) {
        this.problem = /** @type {Error} */ (error).message;
      }
      this.askedAt = null;
      this.tell();
    }
    // The server shares the machine with the job, so it rests longer than it worked.
    const rest = this.problem ? 0 : 3 * (performance.now() - started);
    setTimeout(() => this.follow(), Math.max(FOLLOW_MS, rest));
  }

  tell() {
    const isOverdue = this.askedAt !== null && performance.now() - this.askedAt > OVERDUE_MS;
    const trouble = this.problem
      ? `Not live: ${this.problem}`
      : isOverdue && "Waiting for the server";
    const state = trouble || this.hindrance || (this.isRunning() ? "Live" : "Watching for changes");
    const ageUs = (Date.now() - this.updatedAt.getTime()) * 1000;
    const age = ageUs > OVERDUE_MS * 1000 ? `, ${time(ageUs, 1e6)} ago` : "";
    const clock = this.updatedAt.toLocaleTimeString("en-GB");
    this.status.textContent = `${state}. Updated at ${clock}${age}.`;
    this.status.className = trouble ? "alarm" : "note";
  }
}
