// The choice between ranking call sites by live bytes, by allocations and by temporary blocks.

import { choices } from "./choices.js";
import { choice, el, note } from "./dom.js";
import { flameGraph } from "./flame.js";
import { count, counted, percent } from "./format.js";
import { holdersOf, searchOf, siteCell } from "./holders.js";
import { table } from "./table.js";

const SORT_NAMES = { allocations: "Allocations", temporary: "Temporary blocks" };

/** Such as "90.0% freed at once, 10.0% up to 1 s". @param {ChurnRow} row */
function lifetimes(row) {
  const span = (/** @type {ChurnRow["lifetimes"][0]} */ { up_to_us: us, up_to_events: events }) => {
    if (us) return us < 1e6 ? `up to ${us / 1e3} ms` : `up to ${count(us / 1e6)} s`;
    return events ? `up to ${count(events)} events` : "longer";
  };
  const parts = [
    { blocks: (row.temporary ?? 0) - row.replaced, what: "freed at once" },
    ...row.lifetimes.map((bin) => ({ blocks: bin.blocks, what: span(bin) })),
    { blocks: row.never_freed, what: "not freed" },
  ];
  return parts
    .filter(({ blocks }) => blocks >= row.allocations / 2000)
    .map(({ blocks, what }) => `${percent(blocks / row.allocations)} ${what}`)
    .join(", ");
}

/** @param {Churn} churn @param {string[]} about What a download is of. */
function churnOf({ sort, total, estimated, is_partial, rows, other_rows, calls, flame }, about) {
  const noun = sort === "temporary" ? "temporary block" : "allocation";
  const measure = {
    meaning: `the number of ${noun}s`,
    short: count,
    exact: (/** @type {number} */ amount) => counted(amount, noun),
  };
  const graph = flame && flameGraph(flame.calls, measure, estimated);
  const amount = (/** @type {ChurnRow} */ site) => site[sort] ?? 0;
  const describe = (/** @type {ChurnRow} */ site) => (/** @type {Path} */ path) =>
    `${estimated ? "About " : ""}${counted(path.amount, noun)}, ` +
    `${percent(path.amount / Math.max(1, amount(site)))} of this row, came this way:`;
  const grid = table(
    "holders",
    `${SORT_NAMES[sort]}, by call site${estimated ? " (estimated)" : ""}`,
    rows.map((site, row) => ({ site, row })),
    [
      { name: "Allocations", kind: "count", value: ({ site }) => site.allocations },
      { name: "Temporary", kind: "count", value: ({ site }) => site.temporary },
      { name: "± Error", kind: "count", value: ({ site }) => site[`${sort}_error`] },
      { name: "Share", kind: "share", value: ({ site }) => amount(site) / Math.max(1, total) },
      { name: "Allocated", kind: "bytes", value: ({ site }) => site.allocated_bytes },
      {
        name: "Call site",
        kind: "long",
        value: ({ site }) => site.name,
        show: ({ site, row }) => siteCell(sort, site, calls, row, describe(site)),
      },
      { name: "Lifetimes", value: ({ site }) => lifetimes(site) },
    ],
    { search: searchOf(calls, graph), about: [...about, sort] },
  );
  const stretch = is_partial ? "the stretch that still has events" : "the whole run";
  const rest = `\`poolscope top --sort ${sort}\` lists ${counted(other_rows, "smaller row")} too.`;
  return [
    note(
      `${counted(total, noun)} in ${stretch}, whichever moment is chosen. ` +
        "A block is temporary if it is freed or replaced at once.",
    ),
    grid,
    other_rows > 0 && note(rest),
    graph?.element,
  ];
}

/** The holders at a moment or the pool's churn, as the reader chooses.
 * @param {Holders} holders @param {Churn[]} churn @param {string[]} about */
export function rankedSites(holders, churn, about) {
  if (churn.length === 0) return holdersOf(holders, about);
  const body = el("div");
  const chosen = () => churn.findIndex(({ sort }) => sort === choices.get("sort"));
  const fill = () => {
    const own = churn[chosen()];
    const parts = own ? churnOf(own, Object.values(choices.subject)) : holdersOf(holders, about);
    body.replaceChildren(...parts.flatMap((part) => part || []));
  };
  const names = ["Live bytes", ...churn.map(({ sort }) => SORT_NAMES[sort])];
  const buttons = choice("Rank by", names, chosen() + 1, (index) => {
    choices.set({ sort: churn[index - 1]?.sort ?? null });
    fill();
  });
  fill();
  return [el("div", { class: "controls", id: "sort" }, buttons), body];
}
