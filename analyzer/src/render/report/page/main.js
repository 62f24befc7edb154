// Puts the page together, and switches between processes and pools.

import { Sections, Switcher } from "./bar.js";
import { choices, keepingPlace } from "./choices.js";
import { embeddedIndex, freshIndex, Source } from "./data.js";
import { button, byId, drawAllIn, el, note } from "./dom.js";
import { Follower } from "./follow.js";
import { sentence } from "./format.js";
import { ChosenMoment, momentSection } from "./moment.js";
import { plainSection } from "./plain.js";
import { residentSection } from "./resident.js";
import {
  byRank,
  findingsSection,
  processSection,
  replaySection,
  runsSection,
  trendSection,
} from "./sections.js";
import { timelineSection } from "./timeline.js";
import { hideTip } from "./tip.js";

const NO_ROOM = "This file had no room for this pool. `poolscope report --serve` shows every one.";
/** Until the reader chooses something, the page moves to a process that is this many times larger. */
const OVERTAKES = 1.5;

/** @param {string} topic @param {string} text @returns {Finding} */
const alarm = (topic, text) => ({ topic, text, line: null, is_alarm: true, run: null });

/** @param {Run} run */
const bulkOf = (run) => Math.max(run.peak_allocated_bytes ?? 0, run.peak_rss_bytes ?? 0);

class Page {
  /** Counts the times that the reader changed the subject, so that a slow answer cannot replace a later one. */
  turn = 0;
  sections = new Sections();
  processes = new Switcher("Process", (index) => this.open(this.readable[index]));
  pools = new Switcher("Pool", (index) => this.open(this.run, this.run.pools[index]));

  /** @param {Index} index */
  constructor(index) {
    this.index = index;
    this.run = index.runs[0];
    this.source = new Source(index.is_served, -1, -1);
    const isRunning = () => this.index.runs.some((run) => run.status === "running");
    this.follower = index.is_served ? new Follower(() => this.refresh(), isRunning) : null;
    byId("bar").append(
      el("h1", {}, index.title),
      this.processes.element,
      this.pools.element,
      this.follower?.element ?? "",
      this.sections.element,
    );
  }

  get readable() {
    return byRank(this.index.runs.filter((run) => run.status !== "unreadable"));
  }

  /** Keeps to the pool of the same name, where the run has one. @param {Run} run */
  open(run, pool = choices.subject.pool, section = choices.get("section")) {
    const at = ["peak", "end"].find((name) => name === choices.get("at")) ?? null;
    const own = run.pools.includes(pool) ? pool : (run.pools[run.main_pool] ?? null);
    const zooms = [...choices.values.keys()].filter((name) => name.startsWith("zoom"));
    const place = { ...Object.fromEntries(zooms.map((name) => [name, null])), at, section };
    choices.set({ process: run.name, pool: own, ...place }, true);
    return this.load();
  }

  /** Finds the process and the pool that the address names. Gives a finding for each that is not there. */
  findSubject() {
    const { runs, first_pool: firstPool } = this.index;
    const [process, poolName] = [choices.get("process"), choices.get("pool")];
    const [first, last] = [runs[0], runs.find((run) => run.number === this.run.number) ?? runs[0]];
    const overtakes =
      (first.is_failure && !last.is_failure) || bulkOf(first) > OVERTAKES * bulkOf(last);
    const named = runs.find((run) => run.name === process);
    this.run = named ?? (overtakes ? first : last);

    const { name, number, pools, main_pool: mainPool } = this.run;
    const namedPool = pools.indexOf(poolName ?? "");
    const pool = namedPool >= 0 ? namedPool : this.run === first ? firstPool : mainPool;
    choices.subject = pools[pool] ? { process: name, pool: pools[pool] } : { process: name };
    if (this.source.which.run !== number || this.source.which.pool !== pool)
      this.source = new Source(this.index.is_served, number, pool);
    const lacked =
      process && !named ? `process ${process}` : poolName && namedPool < 0 && `pool ${poolName}`;
    const { problem } = this.run;
    return [
      lacked ? alarm("Address", `This report has no ${lacked}, so it shows another.`) : [],
      problem ? alarm("Stale", `This is what was last read. ${sentence(problem)}`) : [],
    ].flat();
  }

  /** Shows what the address names. */
  async load() {
    const [turn, main] = [++this.turn, byId("report")];
    main.ariaBusy = "true";
    const notices = this.findSubject();
    const view = await this.source
      .view(this.run.revision)
      .catch((error) => sentence(error.message));
    const problem = typeof view === "string" ? view : view === null && NO_ROOM;
    if (problem) notices.push(alarm("Missing", problem));
    const draw = await this.prepare(typeof view === "string" ? null : view, notices);
    if (turn !== this.turn) return;
    draw();
    this.sections.goToChosen();
    main.ariaBusy = "false";
  }

  /** Shows what is new, with every choice kept. False if the reader was in the way. */
  async refresh() {
    const [turn, index] = [this.turn, await freshIndex()];
    const isInTheWay = () =>
      turn !== this.turn || byId("report").ariaBusy === "true" || this.follower?.hindrance;
    if (isInTheWay()) return false;
    if (JSON.stringify(index) === this.drawnIndex) return true;
    this.index = index;
    const notices = this.findSubject();
    const view = await this.source.view(this.run.revision);
    const at = choices.get("at");
    const draw = await this.prepare(view, notices);
    if (isInTheWay() || at !== choices.get("at") || ChosenMoment.awaited > 0) return false;
    draw();
    return true;
  }

  /** Fetches the chosen moment, and gives a function that draws the page at once.
   * @param {View | null} view @param {Finding[]} notices */
  async prepare(view, notices) {
    const { index, run, source } = this;
    const [chosen, at] = [new ChosenMoment(view?.moments ?? [], source), choices.get("at")];
    if (at && chosen.shown) await chosen.load(at);
    const open = (/** @type {Run} */ other) => this.open(other, choices.subject.pool, null);
    const linkTo = (/** @type {number} */ number) => {
      const other = index.runs.find((own) => own.number === number && own !== run);
      return other ? button("Show it", () => open(other), { class: "link" }) : null;
    };
    return () => {
      const findings = [
        notices,
        index.overview ?? [],
        index.unseen,
        index.growth.filter((finding) => finding.run !== run.number),
        view?.findings ?? [],
        index.outliers ?? [],
      ];
      const whole = view && residentSection(view);
      const ofPool = [
        view && timelineSection(view, chosen),
        momentSection(chosen, view?.churn ?? []),
      ];
      const parts = [
        findingsSection(findings.flat(), view, linkTo),
        ...(view?.pool_leads ? [...ofPool, whole] : [whole, ...ofPool]),
        ...(view?.sections.map(plainSection) ?? []),
        view && replaySection(view),
        view && trendSection(view),
        runsSection(index, run, open),
        view && processSection(view),
        note(`Made by poolscope ${index.version}.`),
      ];
      const main = byId("report");
      keepingPlace(main, () => {
        main.replaceChildren(...parts.flatMap((part) => part ?? []));
        drawAllIn(main);
      });
      hideTip();
      this.updateBar();
      this.drawnIndex = view && JSON.stringify(index);
    };
  }

  updateBar() {
    const name = (/** @type {Run} */ run) =>
      `${run.rank === null ? "" : `rank ${run.rank} · `}${run.status} · ${run.name}`;
    this.processes.offer(this.readable.map(name), this.readable.indexOf(this.run));
    this.pools.offer(this.run.pools, this.source.which.pool);
    this.sections.update();
  }
}

choices.read();
const page = new Page(await embeddedIndex());
addEventListener("hashchange", () => {
  choices.read();
  page.load();
});
await page.load();
