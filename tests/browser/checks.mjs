// Compares what the page shows with what the commands say of the same input.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { ask, grouped, includes } from "./reader.mjs";

/** What the report is of. */
export let input;

export function setInput(path) {
  input = path;
}

export const column = (rows, name) => rows.map((row) => Number(row[name]));

/** A name as the page spells it. */
const spelled = (name) =>
  name.replace(/[\p{Cc}\u202e]/gu, (c) =>
    c === "\t" ? "\\t" : `\\u{${c.charCodeAt(0).toString(16)}}`,
  );

/** A row's own name, without that of the larger site that it is a part of. */
export const title = (row) => row["Call site"].replace(/, (under|calling) .*/, "");

export async function checkHolders(reader, ...options) {
  const { rows: sites } = ask("top", input, ...options);
  const rows = await reader.download("#holders");
  assert.ok(sites.length > 0);
  assert.deepEqual(
    rows.map((row) => [title(row), Number(row["Holds (bytes)"]), Number(row.Blocks)]),
    sites.map((site) => [spelled(site.name), site.bytes, site.blocks]),
  );
  return sites;
}

/** Checks a tip on a single event against that event's row in `poolscope table`. */
export function checkEvent(tip) {
  const seq = /^Event ([\d,]*\d)/.exec(tip)[1].replaceAll(",", "");
  const words = ["table", input, "--seq", `${seq}..${seq}`];
  const row = execFileSync(process.env.POOLSCOPE, words).toString().split("\n")[1].split("\t");
  assert.equal(row[2], seq);
  includes(tip, `${grouped(Number(row[3]))} B`);
  assert.match(tip, new RegExp(`Allocated: .*\\(${grouped(Number(row[4]))} B\\)`));
}
