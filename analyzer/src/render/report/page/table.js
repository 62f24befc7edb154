// Tables that sort, search and download. Sorting and the download use exact values.

import { button, el } from "./dom.js";
import { count, percent, size } from "./format.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} name
 * @property {(row: Row) => string | number | null} value
 * @property {"bytes" | "count" | "share" | "long"} [kind]
 * @property {(row: Row) => Node | string} [show] In place of the formatted value.
 */

const FORMATS = { bytes: size, count, share: percent };

/** A cell that neither breaks its row nor runs as a spreadsheet's formula.
 * @param {string | number | null} value */
function tsvCell(value) {
  if (typeof value !== "string") return `${value ?? ""}`;
  const text = value.replace(/[\t\r\n]/g, " ").replace(/^[=+\-@]/, "'$&");
  return text.startsWith('"') ? `"${text.replaceAll('"', '""')}"` : text;
}

/** @param {string} name @param {(string | number | null)[][]} lines */
function download(name, lines) {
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

/**
 * Null without rows. Columns without values are left out.
 * @template Row
 * @param {string} id
 * @param {string} title
 * @param {Row[]} rows
 * @param {Column<Row>[]} allColumns
 * @param {{search?: (row: Row) => string, current?: Row}} options
 */
export function table(id, title, rows, allColumns, { search, current } = {}) {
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
  const body = el("tbody", {}, ...lines.map((line) => line.element));

  const heads = columns.map((column) => {
    const head = el("th", { scope: "col", class: isNumber(column) ? "number" : "" });
    const sort = () => {
      const before = head.getAttribute("aria-sort");
      const falls = before ? before === "ascending" : isNumber(column);
      for (const other of heads) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", falls ? "descending" : "ascending");
      lines.sort((a, b) => compare(column.value(a.row), column.value(b.row)) * (falls ? -1 : 1));
      body.replaceChildren(...lines.map((line) => line.element));
    };
    head.append(button(column.name, sort));
    return head;
  });

  const field =
    search &&
    el("input", { type: "search", placeholder: "Search", "aria-label": `Search ${title}` });
  const nothing = el("p", { class: "note", hidden: "" }, "No row matches.");
  field?.addEventListener("input", () => {
    const wanted = field.value.toLowerCase();
    for (const { row, element } of lines)
      element.hidden = !search?.(row).toLowerCase().includes(wanted);
    nothing.hidden = lines.some((line) => !line.element.hidden);
  });
  const save = () => {
    const names = columns.map(({ name, kind }) => (kind === "bytes" ? `${name} (bytes)` : name));
    const shown = lines.filter((line) => !line.element.hidden);
    download(id, [names, ...shown.map(({ row }) => columns.map((column) => column.value(row)))]);
  };
  const grid = el("table", { "aria-label": title }, el("thead", {}, el("tr", {}, ...heads)), body);
  return el(
    "div",
    { class: "table", id },
    el("div", { class: "controls" }, el("h3", {}, title), field, button("Download TSV", save)),
    el("div", { class: "scroll", tabindex: "0" }, grid),
    nothing,
  );
}
