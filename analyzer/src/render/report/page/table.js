// Tables that sort, search and download. Sorting and the download use exact values.

import { choices } from "./choices.js";
import { button, el } from "./dom.js";
import { count, counted, percent, size } from "./format.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} name
 * @property {(row: Row) => string | number | null} value
 * @property {"bytes" | "count" | "share" | "long"} [kind]
 * @property {(row: Row) => Node | string} [show] In place of the formatted value.
 */

const FORMATS = { bytes: size, count, share: percent };

/** A cell that does not run as a spreadsheet's formula. No value holds a tab or a line break.
 * @param {string | number | null} value */
function tsvCell(value) {
  if (typeof value !== "string") return `${value ?? ""}`;
  const text = value.replace(/^\s*[=+\-@]/, "'$&");
  return text.startsWith('"') ? `"${text.replaceAll('"', '""')}"` : text;
}

/** @param {string[]} words They name the file. @param {(string | number | null)[][]} lines */
function download(words, lines) {
  const short = (/** @type {string} */ word) => word.replace(/\.pscope$/, "").slice(-60);
  const name = words.map((word) => short(word).replace(/[^\p{L}\p{N}.]+/gu, "-")).join("_");
  const text = lines.map((line) => `${line.map(tsvCell).join("\t")}\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/tab-separated-values" }));
  el("a", { href, download: `${name}.tsv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {string | number | null} a @param {string | number | null} b */
function compare(a, b) {
  if (typeof a === "string" && typeof b === "string")
    return a.localeCompare(b, "en", { numeric: true });
  return Number(a ?? -1) - Number(b ?? -1);
}

/** What is searched for in a table, in lower case. A label that was copied from the flame graph
 * loses its size. @param {string} id */
export const searchIn = (id) =>
  (choices.get(searchName(id)) ?? "")
    .replace(/ · ~?[\d.,]+( \w+)?\s*$/, "")
    .trim()
    .toLowerCase();

/** The search's name in the address. @param {string} id */
const searchName = (id) => (id === "holders" ? "search" : `search.${id}`);

/**
 * @template Row
 * @typedef {object} Options
 * @property {(wanted: string) => (row: Row) => boolean} [search] Makes the test for a lower-case text.
 * @property {Row} [current]
 * @property {string[]} [about] What a download is of, if not just the process and the pool.
 */

/**
 * Null without rows. Columns without values are left out.
 * @template Row
 * @param {string} id
 * @param {string} title
 * @param {Row[]} rows
 * @param {Column<Row>[]} allColumns
 * @param {Options<Row>} options
 */
export function table(id, title, rows, allColumns, options = {}) {
  const { search, current, about = Object.values(choices.subject) } = options;
  if (rows.length === 0) return null;
  const columns = allColumns.filter((column) =>
    rows.some((row) => (column.value(row) ?? "") !== ""),
  );
  const isNumber = (/** @type {Column<Row>} */ { kind }) => kind && kind !== "long";

  const cell = (/** @type {Column<Row>} */ column, /** @type {Row} */ row) => {
    const [value, kind] = [column.value(row), column.kind];
    const text =
      typeof value === "number" && kind && kind !== "long" ? FORMATS[kind](value) : value;
    const attributes = { class: isNumber(column) ? "number" : (kind ?? "") };
    const element = el("td", attributes, column.show?.(row) ?? `${text ?? ""}`);
    if (kind === "bytes" && typeof value === "number") element.title = `${count(value)} B`;
    return element;
  };
  const lines = rows.map((row) => ({
    row,
    element: el(
      "tr",
      row === current ? { "aria-current": "true" } : {},
      ...columns.map((c) => cell(c, row)),
    ),
  }));
  const body = el("tbody");

  const heads = columns.map((column) => {
    const head = el("th", { scope: "col", class: isNumber(column) ? "number" : "" });
    const chooseOrder = () => {
      const before = head.getAttribute("aria-sort");
      const falls = before ? before === "ascending" : isNumber(column);
      choices.set({ [`sort.${id}`]: `${falls ? "-" : ""}${column.name}` });
      sort();
    };
    head.append(button(column.name, chooseOrder));
    return head;
  });
  const sort = () => {
    const order = choices.get(`sort.${id}`);
    for (const [index, { name, value }] of columns.entries()) {
      const sign = order === name ? 1 : order === `-${name}` ? -1 : 0;
      heads[index].ariaSort = sign ? (sign < 0 ? "descending" : "ascending") : null;
      if (sign) lines.sort((a, b) => compare(value(a.row), value(b.row)) * sign);
    }
    body.replaceChildren(...lines.map((line) => line.element));
  };
  sort();

  const value = choices.get(searchName(id)) ?? "";
  const field =
    search &&
    el("input", { type: "search", value, placeholder: "Search", "aria-label": `Search ${title}` });
  const matches = el("p", { class: "note", role: "status" });
  const filter = () => {
    const wanted = searchIn(id);
    const test = search?.(wanted);
    for (const { row, element } of lines) element.hidden = Boolean(wanted && test && !test(row));
    const shown = lines.filter((line) => !line.element.hidden).length;
    matches.hidden = !(wanted && test);
    matches.textContent = `The search matches ${shown || "none"} of ${counted(lines.length, "row")}.`;
  };
  filter();
  field?.addEventListener("input", () => {
    choices.set({ [searchName(id)]: field.value || null });
    filter();
  });
  const save = () => {
    const names = columns.map(({ name, kind }) => (kind === "bytes" ? `${name} (bytes)` : name));
    const shown = lines.filter((line) => !line.element.hidden);
    download(
      [id, ...about],
      [names, ...shown.map(({ row }) => columns.map((column) => column.value(row)))],
    );
  };
  const grid = el("table", { "aria-label": title }, el("thead", {}, el("tr", {}, ...heads)), body);
  return el(
    "div",
    { class: "table", id },
    el("div", { class: "controls" }, el("h3", {}, title), field, button("Download TSV", save)),
    el("div", { class: "scroll", tabindex: "0" }, grid),
    matches,
  );
}
