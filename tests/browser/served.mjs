// Scenarios for `report --serve`. Those that need more than a server start their own jobs.

import assert from "node:assert/strict";
import { once } from "node:events";
import { appendFileSync, readdirSync, renameSync, writeFileSync } from "node:fs";
import { checkEvent, checkHolders, input } from "./checks.mjs";
import { ask, grouped, includes, Reader, start } from "./reader.mjs";

/** Leaks until its standard input closes, and then exits with code 7. */
const JOB = `
import os, select, sys
kept = []
def leak(): kept.append(bytearray(5000))
def fill(): return [bytearray(100000) for _ in range(20)]
big = fill()
print(os.getpid(), flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]: leak()
sys.exit(7)`;

/** Records the job into the run. `line` is its pid, and `trace` its trace's name. */
async function startJob() {
  const job = await start(
    "record",
    "-o",
    input,
    "--stacks",
    "all",
    "--",
    "/usr/bin/python3",
    "-S",
    "-c",
    JOB,
  );
  const trace = readdirSync(input).find(
    (name) => name.includes(job.line) && name.endsWith(".pscope"),
  );
  return { ...job, trace };
}

async function serve(browser) {
  const server = await start("report", input, "--serve");
  return [await Reader.open(browser, server.line), server.child];
}

/** Waits until the page has been drawn anew. */
async function redrawn(reader) {
  const old = await reader.page.$("#findings");
  await reader.page.waitForFunction((element) => !element.isConnected, old);
}

export const scenarios = {
  async served(browser) {
    const [reader] = await serve(browser);
    includes(await reader.text("#detail"), "summarized");
    await reader.drag("#paired", 0.3, 0.35);
    await reader.until("#detail", "every event");
    await reader.until("#stacked", /known at \d{2,} instants/);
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
    await reader.close();
  },

  /** The file late.pscope is the trace of a rank that leaks. */
  async following(browser) {
    const jobs = await Promise.all([startJob(), startJob()]);
    const [reader] = await serve(browser);
    const option = (job) => reader.page.locator("#switch-process option", { hasText: job.trace });
    const shown = await reader.page.inputValue("#switch-process");
    const [first, picked] = shown.includes(jobs[0].trace) ? jobs : jobs.toReversed();
    await reader.page.focus("#switch-process");
    await reader.switchTo("process", await option(picked).textContent());
    includes(await reader.text("#findings"), "The process is still running");
    process.kill(Number(picked.line), "SIGKILL");
    await reader.until("#findings", "The run was cut off");

    // The shown process has ended, and the others are still followed.
    first.child.stdin.end();
    await option(first).filter({ hasText: "failed" }).waitFor({ state: "attached" });
    await reader.until("#freshness", "Watching for changes");
    renameSync("late.pscope", `${input}/late.pscope`);
    await reader.until("#findings", "In late.pscope (rank 5): Live bytes are still growing");
    await reader.page
      .locator("#findings dd", { hasText: "late.pscope" })
      .getByRole("button")
      .click();
    await reader.until("#growth", "remember (");
    await reader.close();
  },

  async refreshing(browser) {
    const job = await startJob();
    const [reader, server] = await serve(browser);
    assert.match(await reader.text("#freshness"), /^Live. Updated at \d\d:\d\d:\d\d/);
    await reader.page.evaluate(() => {
      const dims = new MutationObserver(() => console.error("the page was dimmed"));
      dims.observe(document.querySelector("main"), { attributeFilter: ["aria-busy"] });
    });
    const seq = ask("summary", input).traces[0].events - 5;
    await reader.page.waitForFunction(
      (least) =>
        Number(/to ([\d,]*\d)/.exec(window.detail.textContent)[1].replaceAll(",", "")) > least,
      seq,
    );
    const unmarked = await reader.text("#timeline .legend");
    await reader.page.fill("#moment form input", `${seq}`);
    await reader.page.keyboard.press("Enter");
    await reader.until("#position", `At event ${grouped(seq)}:`);
    await reader.press("#timeline", "Zoom in");
    await reader.press("#holders", "Blocks");
    await reader.page
      .locator("#holders summary:visible", { hasText: "<string>:5" })
      .first()
      .click();
    await reader.page.fill("#holders input", "<string>");
    const view = () =>
      Promise.all(["#position", "#holders"].map((part) => reader.page.innerText(part)));
    await reader.until("#holders .path >> nth=0", "came this way");
    const [before, stretch] = [await view(), await reader.stretch()];

    await redrawn(reader);
    assert.deepEqual([await view(), await reader.stretch()], [before, stretch]);
    assert.ok(await reader.page.locator("#holders input").evaluate((own) => own.matches(":focus")));
    assert.notEqual(await reader.text("#timeline .legend"), unmarked);
    const rows = await reader.download("#holders");
    assert.equal(
      reader.downloaded,
      `holders_${job.trace.replace(".pscope", "")}_heap_seq-${seq}.tsv`,
    );
    const { sites } = ask("top", input, "--at", `${seq}`);
    for (const row of rows)
      assert.ok(
        sites.some((own) => own.name === row["Call site"] && own.bytes === +row["Holds (bytes)"]),
      );

    await reader.page.uncheck("#follow");
    await reader.until("#freshness", "Paused. Updated at");
    await reader.page.check("#follow");
    server.kill();
    await once(server, "exit");
    await reader.until("#freshness.alarm", "Not live: the server does not answer. Updated at");
    assert.deepEqual(await view(), before);
    reader.errors = reader.errors.filter((error) => !error.startsWith("Failed to load resource"));
    await reader.close();
  },

  /** After 300,000 events, the job adds 201 for each line that it is sent. */
  async carrying(browser) {
    const job = await start("record", "-o", input, "--", "./stepwise", "300000");
    const [reader] = await serve(browser);
    await reader.press("#moment", "End");
    const passedOver = async () =>
      /cover the first ([\d,]+) events/.exec(await reader.text("#findings"))?.[1];
    // A whole pass is also due after a rest, so now and then a refresh is one.
    for (let [round, carried] = [0, 0]; carried < 2; round++) {
      assert.ok(round < 6, "every refresh passed over the whole trace");
      job.child.stdin.write("\n");
      await once(job.child.stdout.resume(), "data");
      const [{ events, pools }] = ask("summary", input).traces;
      await reader.until("#detail", `to ${grouped(pools[0].peak_seq)},`);
      const passed = await passedOver();
      if (passed && Number(passed.replaceAll(",", "")) < events) carried++;
      await checkHolders(reader, "--at", "end");
    }
    const [{ peak_allocated_bytes: peak }] = ask("summary", input).traces[0].pools;
    for (const chart of ["#paired", "#stacked canvas"])
      assert.match(
        await reader.hover(chart, 0.992),
        new RegExp(`Allocated: .*${grouped(peak)} B|keep \\(`),
      );
    await reader.page.mouse.move(0, 0);
    await reader.press("#moment", "Peak");
    await checkHolders(reader, "--at", "peak");
    await reader.close();
  },

  async log(browser) {
    const value = (row) => 550_000_000 + ((row * 7919) % 10_007) * 1000;
    const rows = Array.from({ length: 100_000 }, (_, row) => `${row},${value(row)}\n`);
    writeFileSync(input, `step,rss_bytes\n${rows.join("")}`);
    const checkValues = async (reader) => {
      for (const across of [0.3, 0.55, 0.8]) {
        const tip = await reader.hover("#timeline canvas", across);
        const row = Number(/^Row ([\d,]+)/.exec(tip)[1].replaceAll(",", ""));
        assert.ok(tip.endsWith(`(${grouped(value(row))} B)`), tip);
      }
    };
    const zoomIn = async (reader) => {
      for (let times = 0; times < 7; times++) await reader.press("#timeline", "Zoom in");
      await reader.until("#detail", "with every value shown");
      await checkValues(reader);
    };
    await start("report", input, "-o", "log.html");
    const [reader] = await serve(browser);
    includes(await reader.text("#detail"), "summarized");
    await checkValues(reader);
    await zoomIn(reader);

    // The writer has got only halfway through its last line.
    await reader.press("#timeline", "Whole run");
    appendFileSync(input, "100000,900000000\n100001,95");
    await reader.until("#detail", "Row 0 to 100,000,");
    await reader.close();

    const file = await Reader.open(browser, `file://${process.cwd()}/log.html`);
    await zoomIn(file);
    await file.close();
  },
};
