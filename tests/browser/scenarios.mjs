// `node scenarios.mjs SCENARIO URL INPUT`: uses the report of INPUT, and compares it with `--json`.
// tests/tests/report.rs makes the reports and runs this.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { ask, grouped, includes, launch, Reader } from "./reader.mjs";

const [scenario, url, input] = process.argv.slice(2);
const column = (rows, name) => rows.map((row) => Number(row[name]));

async function checkHolders(reader, ...options) {
  const { sites } = ask("top", input, ...options);
  const rows = await reader.download("#holders");
  assert.ok(sites.length > 0);
  assert.deepEqual(
    rows.map((row) => [row["Call site"], Number(row["Holds (bytes)"]), Number(row.Blocks)]),
    sites.map((site) => [site.name.replaceAll("\t", " "), site.bytes, site.blocks]),
  );
  return sites;
}

/** Checks a tip on a single event against that event's row in `poolscope table`. */
function checkEvent(tip) {
  const seq = /^Event ([\d,]*\d)/.exec(tip)[1].replaceAll(",", "");
  const words = ["table", input, "--seq", `${seq}..${seq}`];
  const row = execFileSync(process.env.POOLSCOPE, words).toString().split("\n")[1].split("\t");
  assert.equal(row[2], seq);
  includes(tip, `${grouped(Number(row[3]))} B`);
  assert.match(tip, new RegExp(`Allocated: .*\\(${grouped(Number(row[4]))} B\\)`));
}

const scenarios = {
  async snapshot(reader) {
    const [oom] = ask("why", input).ooms;
    const findings = await reader.text("#findings dl");
    for (const part of ["fragmented", oom.site, oom.fixes[0].line]) includes(findings, part);

    const sites = await checkHolders(reader, "--at", "oom");
    await reader.press("#holders", "Blocks");
    await reader.press("#holders", "Blocks");
    const blocks = sites.map((site) => site.blocks).sort((a, b) => a - b);
    assert.deepEqual(column(await reader.download("#holders"), "Blocks"), blocks);
    assert.equal(
      await reader.text("#holders tbody tr:last-child td:nth-child(3)"),
      `${blocks.at(-1)}`,
    );
    await reader.page.fill("#holders input", "RESET_model");
    assert.equal(await reader.page.locator("#holders tbody tr:visible").count(), 1);

    const { free_blocks: free, allocated_bytes: allocated } = ask(
      "blocks",
      input,
      "--at",
      "oom",
      "-n",
      "100",
    );
    const listed = column(await reader.download("#free-blocks"), "Size (bytes)");
    assert.deepEqual(
      listed,
      free.map((block) => block.size_bytes),
    );
    includes(await reader.hover("#flame button >> nth=0", 0.5), `${grouped(allocated)} B`);
    await reader.page.focus("#flame button >> nth=0");
    await reader.page.keyboard.press("ArrowDown");
    includes(await reader.text("#tip"), "<module> (decomfl_main.py:197)");
    includes(await reader.text("#timeline .legend"), "Capacity: 1.71 GiB");
    const owner = /Owner: (.*)/.exec(await reader.hover("#map canvas", 0.3, 0.08))[1];
    assert.ok(sites.some((site) => site.name === owner));

    const trials = await reader.download("#settings");
    const { results } = ask("replay", input);
    assert.deepEqual(
      column(trials, "Peak reserved (bytes)"),
      results.map((r) => r.peak_reserved_bytes),
    );
    includes(await reader.text("#trend"), ask("trend", input).reason);
  },

  async failed(reader, browser) {
    const [trace] = ask("summary", input).traces;
    const pool = trace.pools.find((own) => own.name === "gpu:0");
    includes(
      await reader.text("#findings"),
      `out of memory in step ${trace.failed_step}, phase forward`,
    );
    includes(await reader.text("#command"), "training 4 700");

    // From the keyboard, walk to the peak.
    await reader.press("#timeline", "Peak");
    await reader.page.focus("#paired");
    for (const key of "++") await reader.page.keyboard.press(key);
    const at = async () => Number(/^Event (\d+)/.exec(await reader.text("#tip"))[1]);
    for (let steps = 0; steps < 200 && (await at()) !== pool.peak_seq; steps++) {
      const key = (await at()) < pool.peak_seq ? "ArrowRight" : "ArrowLeft";
      await reader.page.keyboard.press(key);
      if (steps % 20 === 19) await reader.page.keyboard.press(`Shift+${key}`);
    }
    includes(await reader.text("#tip"), `(${grouped(pool.peak_allocated_bytes)} B)`);
    includes(await reader.text("#tip"), "forward");

    const linear = await reader.picture("#paired");
    await reader.press("#timeline", "Log");
    assert.notEqual(await reader.picture("#paired"), linear);
    await reader.press("#timeline", "Time");
    assert.match(await reader.text("#detail"), /^[\d.,]+ m?s to [\d.,]+ m?s/);
    await reader.press("#moment", "Peak");
    await checkHolders(reader, "--at", "peak");
    await reader.switchTo("pool", "heap");
    includes(await reader.text("#findings"), "Pool heap peaked");
    await checkHolders(reader, "--pool", "heap");

    const options = { viewport: { width: 375, height: 700 }, colorScheme: "dark" };
    const phone = await Reader.open(browser, url, options);
    await phone.press("#timeline", "Zoom in");
    assert.ok((await phone.stretch())[0] > 0);
    await phone.close();
  },

  async ranks(reader) {
    const { traces, outliers } = ask("summary", input);
    const peak = (trace) => trace.pools[0].peak_allocated_bytes;
    includes(await reader.text("#findings"), "None of the 70 processes failed");
    includes(await reader.text("#findings"), `Rank ${outliers[0].rank} stands out`);
    await reader.press("#table-of-runs", "Peak allocated");
    const rows = await reader.download("#table-of-runs");
    assert.deepEqual(
      column(rows, "Peak allocated (bytes)"),
      traces.map(peak).sort((a, b) => b - a),
    );
    assert.equal(rows[0].Note, "outlier");

    await reader.switchTo("process", { index: 69 });
    await checkHolders(reader, "--process", "rank:69");
    await reader.press("#table-of-runs", "rank-0.pscope");
    await reader.until("#findings", "no room");
  },

  async program(reader) {
    const [pool] = ask("summary", input).traces[0].pools;
    await checkHolders(reader, "--at", "peak");
    includes(await reader.text("#holders"), "estimated");
    includes(await reader.text("#detail"), "summarized");
    assert.match(await reader.hover("#stacked canvas", 0.5), /churn\.c:\d+\): about /);

    const bands = await reader.picture("#stacked canvas");
    await reader.drag("#paired", 0.3, 0.5);
    const [from, to] = await reader.stretch();
    assert.ok(from > 0 && to - from < pool.allocations / 2, `${from} to ${to}`);
    assert.notEqual(await reader.picture("#stacked canvas"), bands);
    await reader.press("#timeline", "Pan right");
    assert.ok((await reader.stretch())[0] > from);

    await reader.press("#timeline", "Peak");
    includes(await reader.text("#detail"), "every event");
    assert.deepEqual(await reader.stretch(), [pool.peak_seq - 100, pool.peak_seq + 100]);
    checkEvent(await reader.hover("#paired", 0.4));
  },

  async empty(reader) {
    includes(await reader.text("#findings"), "no events");
    assert.deepEqual(await reader.sections(), ["findings", "runs", "process"]);
  },

  async series(reader) {
    assert.deepEqual(await reader.sections(), ["findings", "timeline", "trend", "runs", "process"]);
    includes(await reader.text("#findings"), ask("trend", input).reason);
    assert.match(await reader.hover("#timeline canvas", 0.5), /rss_bytes: .* MiB/);
  },

  async markup(reader) {
    const [site] = await checkHolders(reader, "--at", "peak");
    includes(site.name, "<img src=x");
    await reader.page.click("#holders summary");
    await reader.until("#holders pre", "<img src=x");
    for (const part of ["#findings", "#phases", "#flame", "#stacked", "#command"]) {
      includes(await reader.text(part), "<img src=x");
    }
    includes(await reader.hover("#paired", 0.5), "</script><img src=x");
    includes(await reader.text("#findings"), "5 events went missing");
    assert.equal(await reader.page.locator("img").count(), 0);
    assert.equal((await reader.download("#phases"))[0].Phase.charAt(0), "'");
  },

  async served(reader) {
    includes(await reader.text("#detail"), "summarized");
    await reader.drag("#paired", 0.3, 0.35);
    await reader.until("#detail", "every event");
    await reader.drag("#paired", 0.5, 0.52);
    const tip = await reader.hover("#paired", 0.5);
    checkEvent(tip);

    await reader.page.mouse.down();
    await reader.page.mouse.up();
    const seq = /^Event ([\d,]*\d)/.exec(tip)[1];
    await reader.until("#position", `At event ${seq}:`);
    await checkHolders(reader, "--at", seq);
    await reader.page.fill("#moment form input", "step:9");
    await reader.page.keyboard.press("Enter");
    await reader.until("#moment [role=alert]", "has no step 9");
  },

  /** The recorded program ends once the file `go` exists. */
  async following(reader) {
    includes(await reader.text("#findings"), "still running");
    writeFileSync("go", "");
    await reader.until("#findings", "exited with code 7");
  },
};

const browser = await launch();
try {
  const reader = await Reader.open(browser, url);
  await scenarios[scenario](reader, browser);
  await reader.close();
} finally {
  await browser.close();
}
