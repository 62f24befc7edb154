// The sections made of words and tables. Each is null where the trace cannot fill it.

import { fold } from "./choices.js";
import { button, el, note, pasteLine, section, withCode } from "./dom.js";
import { capitalized, count, counted, sentence, size, time } from "./format.js";
import { siteCell } from "./holders.js";
import { flattens, lineChart } from "./lines.js";
import { table } from "./table.js";
import { Viewport } from "./viewport.js";

/** May wrap after each comma. @param {string} text */
const breakable = (text) =>
  el("span", {}, ...text.split(/(?<=,)/).flatMap((part) => [part, el("wbr")]));

/** @param {unknown[][]} facts Each a name and its value. */
const factList = (facts) =>
  el(
    "dl",
    {},
    ...facts.flatMap(([name, value]) => [el("dt", {}, `${name}`), el("dd", {}, `${value}`)]),
  );

/** @param {Finding[]} findings @param {View | null} view
 * @param {(run: number) => Node | null} linkTo A link to another process. */
export function findingsSection(findings, view, linkTo) {
  const entries = findings.flatMap(({ topic, text, line, is_alarm, run }) => [
    el("dt", is_alarm ? { class: "alarm" } : {}, topic),
    el("dd", {}, ...withCode(text), " ", run !== null && linkTo(run), line && pasteLine(line)),
  ]);
  const account = view?.why_text;
  return section(
    "findings",
    "Findings",
    el("dl", {}, ...entries),
    account &&
      fold("why", withCode("The full account, as `poolscope why` gives it"), () => [
        el("pre", { tabindex: "0" }, account),
      ]),
    ...(view?.omissions ?? []).map((omission) => note(omission)),
  );
}

/** @param {View} view */
export function replaySection({ replay }) {
  if (!replay) return null;
  const { fidelity, results, baseline, relaid_baseline: relaid, capacity_bytes: capacity } = replay;
  const trials = [
    ...results,
    ...(results.some((trial) => trial.is_recorded) ? [] : [baseline]),
    ...(relaid ? [relaid] : []),
  ];
  const role = (/** @type {Trial} */ trial) =>
    trial.is_recorded ? (trial.relaid ? " (recorded, re-laid)" : " (recorded)") : "";
  const mebibytes = (/** @type {Maybe} */ bytes) =>
    bytes === null ? "" : bytes < 2 ** 20 ? size(bytes) : `${count(bytes / 2 ** 20)} MiB`;
  const room =
    capacity === null ? "with no limit on memory" : `with a capacity of ${mebibytes(capacity)}`;
  const placed = `${count(fidelity.matched)} of ${counted(fidelity.allocations, "allocation")}`;
  return section(
    "replay",
    "Other allocator settings",
    el(
      "p",
      {},
      `The recorded requests, replayed through a model of the allocator ${room}. ` +
        `The live requests alone need ${mebibytes(replay.peak_demand_bytes)}.`,
    ),
    note(`Trust in the replay is ${fidelity.trust}: the model places ${placed} as recorded.`),
    ...fidelity.caveats.map((caveat) => note(sentence(caveat))),
    replay.recorded_failures > 0 &&
      note("A setting fits if it gets past the failed request. What came after is not known."),
    table(
      "settings",
      "Settings, best first",
      trials,
      [
        {
          name: "Settings",
          kind: "long",
          value: (trial) => trial.conf + role(trial),
          show: (trial) => breakable(trial.conf + role(trial)),
        },
        { name: "Fits", value: (trial) => (capacity === null ? null : trial.fits ? "yes" : "no") },
        {
          name: "Peak reserved",
          kind: "bytes",
          value: (t) => t.peak_reserved_bytes,
          show: (t) => mebibytes(t.peak_reserved_bytes),
        },
        {
          name: "Smallest capacity",
          kind: "bytes",
          value: (t) => t.smallest_capacity_bytes,
          show: (t) => mebibytes(t.smallest_capacity_bytes),
        },
        { name: "Driver calls", kind: "count", value: (trial) => trial.driver_calls },
        {
          name: "Cache flushes",
          kind: "count",
          value: (trial) => (capacity === null ? null : trial.cache_flushes),
        },
      ],
      { current: trials.find((trial) => trial.is_recorded) },
    ),
  );
}

/** @param {View} view */
export function trendSection({ trend, trend_calls: calls, trend_figures: figures }) {
  if (!trend || (trend.verdict === "INSUFFICIENT_EVIDENCE" && trend.series.rows.length < 10))
    return null;
  const facts = (figures ?? "")
    .trim()
    .split("\n")
    .slice(1)
    .map((row) => row.split("\t"));
  const { rows, name, point, system } = trend.series;
  /** @param {string} title @param {"peak_bytes" | "reserved_bytes" | "system_bytes"} key @returns {Line} */
  const line = (title, key) => ({
    name: capitalized(title),
    is_limit: false,
    points: rows.flatMap((row, index) => (row[key] === null ? [] : [[index, row[key]]])),
  });
  const lines = [
    line(name, "peak_bytes"),
    line("reserved", "reserved_bytes"),
    line(system ?? "", "system_bytes"),
  ];
  const highest = rows.reduce(
    (most, row) => Math.max(most, row.reserved_bytes ?? row.peak_bytes),
    0,
  );
  if (trend.verdict !== "POSSIBLE_ALLOCATOR_RETENTION" && flattens(lines[2], highest)) lines.pop();
  const viewport = new Viewport("seq", 0, rows.length - 1, `${capitalized(point)}, counted from 0`);
  const heading = (/** @type {number} */ index) => `${capitalized(point)} ${rows[index].label}`;
  const grownCell = (/** @type {SiteTrend} */ site) =>
    siteCell("growth", site, calls, trend.rows.indexOf(site), () =>
      site.stacks > 1
        ? `Of its ${count(site.stacks)} stacks, this one grew the most:`
        : "Its one stack:",
    );
  const verdict = capitalized(trend.verdict.toLowerCase().replaceAll("_", " "));
  return section(
    "trend",
    "Trend",
    el("p", {}, el("b", {}, `${verdict}. `), trend.reason),
    rows.length > 0 && lineChart(viewport.keepAs("zoom.trend"), () => lines, null, heading),
    ...trend.advice.map((advice) => el("p", {}, ...withCode(advice))),
    facts.length > 0 && fold("trend", ["The figures behind the verdict"], () => [factList(facts)]),
    ...trend.remarks.map((remark) => note(sentence(remark))),
    table("growth", "Call sites that grew", trend.rows, [
      { name: "Course", value: (site) => site.course },
      { name: "Growth", kind: "bytes", value: (site) => site.bytes },
      { name: "± Error", kind: "bytes", value: (site) => site.error_bytes },
      { name: "Holds", kind: "bytes", value: (site) => site.held_bytes },
      { name: "Call site", kind: "long", value: (site) => site.name, show: grownCell },
    ]),
  );
}

/** @param {Run[]} runs */
export const byRank = (runs) =>
  runs.toSorted((a, b) => (a.rank ?? -1) - (b.rank ?? -1) || a.number - b.number);

/** @param {Index} index @param {Run} current @param {(run: Run) => void} open */
export function runsSection(index, current, open) {
  const runs = byRank(index.runs);
  const keys = [...new Set(runs.flatMap((run) => run.labels.map(([key]) => key)))].slice(0, 32);
  const link = (/** @type {Run} */ run) =>
    run === current || run.status === "unreadable"
      ? run.name
      : button(run.name, () => open(run), { class: "link" });
  const remarks = (/** @type {Run} */ run) =>
    [
      run.is_outlier && "outlier",
      run.is_growing && "growing",
      run.has_unseen && "not all was seen",
      run.lost_events !== 0 && run.status !== "unreadable" && "events lost",
    ]
      .filter(Boolean)
      .join(", ");
  const search = (/** @type {string} */ wanted) => (/** @type {Run} */ run) =>
    [run.name, run.status, run.error_type, run.command, ...run.labels.flat()]
      .join("\n")
      .toLowerCase()
      .includes(wanted);
  const about = [index.title];
  return section(
    "runs",
    "Runs",
    table(
      "table-of-runs",
      runs.length === 1 ? "1 process" : `${count(runs.length)} processes`,
      runs,
      [
        { name: "Trace", value: (run) => run.name, show: link },
        { name: "Rank", kind: "count", value: (run) => run.rank },
        ...keys.map((key) => ({
          name: key,
          value: (/** @type {Run} */ run) => new Map(run.labels).get(key) ?? null,
        })),
        { name: "Status", value: (run) => run.status },
        { name: "Error", value: (run) => run.error_type },
        { name: "Failed phase", value: (run) => run.failed_phase },
        { name: "Peak RSS", kind: "bytes", value: (run) => run.peak_rss_bytes },
        { name: "Pool", value: (run) => run.pools[run.main_pool] ?? null },
        { name: "Peak allocated", kind: "bytes", value: (run) => run.peak_allocated_bytes },
        { name: "Peak active", kind: "bytes", value: (run) => run.peak_active_bytes },
        { name: "Peak reserved", kind: "bytes", value: (run) => run.peak_reserved_bytes },
        { name: "Note", value: remarks },
        { name: "Command", kind: "long", value: (run) => run.command },
      ],
      runs.length > 1 ? { current, search, about } : { about },
    ),
    index.omitted_runs > 0 &&
      note(`${count(index.omitted_runs)} more did not fit; \`poolscope summary\` lists them all.`),
  );
}

/** @param {View} view */
export function processSection({ summary, command, pool }) {
  const { events, duration_us: duration, start_unix_us: start } = summary;
  const facts = Object.entries({
    Trace: summary.path,
    Source: summary.source,
    Events: events ? count(events) : null,
    Duration: duration ? time(duration, Math.max(1, duration / 100)) : null,
    Started: start ? new Date(start / 1000).toUTCString() : null,
    Host: summary.host,
    Directory: summary.working_directory,
    "Process id": summary.pid,
  }).concat(
    ...[summary.labels, summary.versions, summary.environment].map((own) => Object.entries(own)),
  );
  const known = facts.filter(([, value]) => value !== null && value !== "");
  if (known.length === 0) return null;
  return section(
    "process",
    "The recording",
    command && pasteLine(command, { id: "command" }),
    factList(known),
    table("pools", "Pools", summary.pools, [
      { name: "Pool", value: (own) => own.name },
      { name: "Allocations", kind: "count", value: (own) => own.allocations },
      { name: "Frees", kind: "count", value: (own) => own.frees },
      { name: "Failures", kind: "count", value: (own) => own.ooms },
      { name: "Peak allocated", kind: "bytes", value: (own) => own.peak_allocated_bytes },
      { name: "Peak reserved", kind: "bytes", value: (own) => own.peak_reserved_bytes },
      { name: "Allocated at the end", kind: "bytes", value: (own) => own.final_allocated_bytes },
    ]),
    table(
      "phases",
      `Phases, in ${pool}`,
      summary.pools.find((own) => own.name === pool)?.phases ?? [],
      [
        { name: "Phase", kind: "long", value: (phase) => phase.path },
        { name: "Entered", kind: "count", value: (phase) => phase.entered },
        { name: "Allocations", kind: "count", value: (phase) => phase.allocations },
        { name: "Peak allocated", kind: "bytes", value: (phase) => phase.peak_allocated_bytes },
        { name: "Peak reserved", kind: "bytes", value: (phase) => phase.peak_reserved_bytes },
        { name: "Note", value: (phase) => (phase.incomplete ? "lower bounds" : null) },
      ],
    ),
  );
}
