// The chosen moment, and the section that shows who holds the memory then.

import { blockTables, figures, mapAndPins } from "./blocks.js";
import { choices } from "./choices.js";
import { rankedSites } from "./churn.js";
import { choice, drawAllIn, el, note, section, withCode } from "./dom.js";
import { capitalized, sentence } from "./format.js";

/** @import { Source } from "./data.js" */

/** The moment that the page shows. It fires "change" when that, or the problem, changes. */
export class ChosenMoment extends EventTarget {
  /** How many moments the server is working on. The page is not redrawn meanwhile. */
  static awaited = 0;
  /** Why the moment that was asked for is not the one shown. */
  problem = "";
  /** What was last asked for, so that a slow answer cannot replace a later one. */
  wanted = "";

  /** @param {MomentView[]} moments Those that came with the view. @param {Source} source */
  constructor(moments, source) {
    super();
    this.moments = moments;
    this.source = source;
    /** @type {MomentView | undefined} */
    this.shown = this.find("oom") ?? this.find("peak") ?? moments[0];
  }

  /** @param {string} at */
  find(at) {
    return this.moments.findLast((own) => own.at === at || (at === "oom" && own.is_failure));
  }

  /** Takes a moment, written as for `--at`. False if another was asked for meanwhile.
   * @param {string} at */
  async load(at) {
    this.wanted = at;
    let [moment, problem] = [this.shown, ""];
    ChosenMoment.awaited++;
    try {
      moment = this.find(at) ?? (await this.source.moment(at));
    } catch (error) {
      problem = sentence(/** @type {Error} */ (error).message);
    }
    ChosenMoment.awaited--;
    if (at === this.wanted) [this.shown, this.problem] = [moment, problem];
    return at === this.wanted;
  }

  /** Shows a moment, and keeps it in the address. @param {string} at */
  async choose(at) {
    if (!(await this.load(at))) return;
    if (!this.problem) choices.set({ at });
    this.dispatchEvent(new Event("change"));
  }
}

/** @param {MomentView} moment @param {Churn[]} churn */
function momentBody(moment, churn) {
  const { top, blocks } = moment;
  const event = `seq:${Math.max(0, blocks.at.next_seq - 1)}`;
  const about = [...Object.values(choices.subject), ...new Set([moment.at, event])];
  return el(
    "div",
    {},
    el("p", { id: "position" }, ...withCode(`At ${blocks.at.description}:`)),
    figures(blocks),
    ...[...new Set([...top.remarks, ...blocks.remarks])].map((remark) => note(sentence(remark))),
    ...rankedSites(moment, churn, about),
    ...mapAndPins(moment, about),
    ...blockTables(blocks, about),
  );
}

/** @param {ChosenMoment} chosen @param {Churn[]} churn */
export function momentSection(chosen, churn) {
  const { moments, source } = chosen;
  if (moments.length === 0) return null;
  const [body, problem] = [el("div"), el("p", { class: "alarm", role: "alert" })];
  const names = moments.map(({ name }) => capitalized(name.replace(/^the /, "")));
  const buttons = choice("Moment", names, -1, (index) => chosen.choose(moments[index].at));
  /** @type {MomentView | undefined} */
  let drawn;
  const show = () => {
    problem.replaceChildren(...withCode(chosen.problem));
    for (const [index, one] of buttons.querySelectorAll("button").entries())
      one.ariaPressed = `${moments[index] === chosen.shown}`;
    if (!chosen.shown || chosen.shown === drawn) return;
    drawn = chosen.shown;
    body.replaceChildren(momentBody(drawn, churn));
    if (body.isConnected) drawAllIn(body);
  };
  chosen.addEventListener("change", show);
  show();

  const field = el("input", {
    type: "text",
    "aria-label": "Another moment",
    placeholder: "1204, 1.5s, step:7",
  });
  const form = el("form", { class: "choice" }, field, el("button", {}, "Show"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    chosen.choose(field.value.trim());
  });
  const controls = el("div", { class: "controls" }, buttons, source.isServed && form);
  return section("moment", "Who holds the memory", controls, problem, body);
}
