// Puts the page together, and switches between processes and pools.

import { embeddedIndex, freshIndex, Source } from "./data.js";
import { byId, el, hideTip, note } from "./dom.js";
import { sentence } from "./format.js";
import { momentSection } from "./moment.js";
import {
  findingsSection,
  processSection,
  replaySection,
  runsSection,
  trendSection,
} from "./sections.js";
import { timelineSection } from "./timeline.js";

/** @import { Choices } from "./timeline.js" */

const FOLLOW_MS = 2000;
const LINKS = {
  timeline: "Chart",
  moment: "Holders",
  replay: "Settings",
  trend: "Trend",
  runs: "Runs",
  process: "Recording",
};
const NO_ROOM = "This file had no room for this pool. `poolscope report --serve` shows every one.";

/** @param {string} label @param {string[]} names @param {number} chosen @param {(index: number) => void} choose */
function switcher(label, names, chosen, choose) {
  if (names.length < 2) return null;
  const list = el(
    "select",
    { id: `switch-${label.toLowerCase()}` },
    ...names.map((name) => el("option", {}, name)),
  );
  list.selectedIndex = chosen;
  list.addEventListener("change", () => choose(list.selectedIndex));
  return el("label", {}, el("span", { class: "note" }, label), list);
}

class Page {
  /** @type {Choices} */
  choices = { axis: "seq", log: null, samples: null, stretch: null, moment: null };
  /** Counts calls of `show`, so that a slow answer cannot replace a later one. */
  turn = 0;
  follows = el("input", { type: "checkbox", id: "follow", checked: "" });

  /** @param {Index} index */
  constructor(index) {
    this.index = index;
    this.run = index.runs[0];
    this.pool = index.first_pool;
  }

  /** Keeps to the pool of the same name, where the run has one. @param {Run} run */
  open(run, pool = run.pools.indexOf(this.run.pools[this.pool])) {
    [this.run, this.pool, this.choices.stretch] = [run, pool < 0 ? run.main_pool : pool, null];
    return this.show();
  }

  async show() {
    const [turn, main] = [++this.turn, byId("report")];
    const source = new Source(this.index.is_served, this.run.number, this.pool);
    main.setAttribute("aria-busy", "true");
    const [view, problem] = await source.view().then(
      (found) => /** @type {const} */ ([found, NO_ROOM]),
      (error) => /** @type {const} */ ([null, sentence(error.message)]),
    );
    if (turn !== this.turn) return;

    const [focus, scroll] = [document.activeElement?.id, scrollY];
    const findings = view?.findings ?? [
      { topic: "Missing", text: problem, line: null, is_alarm: true },
    ];
    const moment = view && momentSection(view, source, this.choices);
    const open = (/** @type {Run} */ run) => this.open(run).then(() => scrollTo(0, 0));
    const { overview, outliers } = this.index;
    const parts = [
      findingsSection([overview ?? [], findings, outliers ?? []].flat(), view),
      view && moment && timelineSection(view, source, this.choices, moment.pick),
      moment?.element,
      view && replaySection(view),
      view && trendSection(view),
      runsSection(this.index, this.run, open),
      view && processSection(view),
      note(`Made by poolscope ${this.index.version}.`),
    ];
    hideTip();
    main.replaceChildren(...parts.flatMap((part) => part ?? []));
    this.showBar();
    if (focus) document.getElementById(focus)?.focus({ preventScroll: true });
    scrollTo(0, scroll);
    // Two frames: the canvases learn their width in the first, and are drawn in the second.
    requestAnimationFrame(() =>
      requestAnimationFrame(() => turn === this.turn && main.setAttribute("aria-busy", "false")),
    );
  }

  showBar() {
    const readable = this.index.runs.filter((run) => run.status !== "unreadable");
    const runs = readable.sort((a, b) => (a.rank ?? -1) - (b.rank ?? -1) || a.number - b.number);
    const name = (/** @type {Run} */ run) =>
      `${run.rank === null ? "" : `rank ${run.rank} · `}${run.status} · ${run.name}`;
    const links = Object.entries(LINKS).filter(([id]) => document.getElementById(id));
    const parts = [
      el("h1", {}, this.index.title),
      switcher("Process", runs.map(name), runs.indexOf(this.run), (index) =>
        this.open(runs[index]),
      ),
      switcher("Pool", this.run.pools, this.pool, (index) => this.open(this.run, index)),
      this.isLive ? el("label", {}, this.follows, "Follow") : null,
      el(
        "nav",
        { "aria-label": "Sections" },
        ...links.map(([id, text]) => el("a", { href: `#${id}` }, text)),
      ),
    ];
    byId("bar").replaceChildren(...parts.flatMap((part) => part ?? []));
  }

  get isLive() {
    return this.index.is_served && this.run.status === "running";
  }

  /** Shows a running job anew every few seconds, but not while the reader is looking closely. */
  async follow() {
    const started = performance.now();
    const isBusy = () =>
      !byId("tip").hidden ||
      this.choices.stretch ||
      document.activeElement?.matches("main input, select");
    if (this.isLive && this.follows.checked && !isBusy() && !document.hidden) {
      const index = await freshIndex().catch(() => null);
      if (index) {
        this.index = index;
        this.run = index.runs.find((run) => run.number === this.run.number) ?? index.runs[0];
        await this.show();
      } else this.follows.checked = false;
    }
    // The server shares the machine with the job, so it rests longer than it worked.
    setTimeout(() => this.follow(), Math.max(FOLLOW_MS, 3 * (performance.now() - started)));
  }
}

const page = new Page(await embeddedIndex());
await page.show();
if (page.index.is_served) setTimeout(() => page.follow(), FOLLOW_MS);
