// Scenarios for a report in a file.

import assert from "node:assert/strict";
import { checkEvent, checkHolders, column, input, title } from "./checks.mjs";
import { ask, grouped, includes, Reader } from "./reader.mjs";

const visibleRows = (reader) => reader.page.locator("#holders tbody tr:visible");

export const scenarios = {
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
    await reader.page.focus("#map canvas");
    await reader.page.keyboard.press("ArrowRight");
    const owner = /Owner: (.*)/.exec(await reader.text("#tip"))[1];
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
    const phone = await Reader.open(browser, reader.url, options);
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

  /** The process maps 60 MiB, after a static program has run unrecorded. */
  async resident(reader, browser) {
    const top = ask("top", input, "--pool", "process", "--limit", "100");
    assert.equal((await reader.sections())[1], "account");
    const findings = await reader.text("#findings");
    assert.match(findings, /RSSThe process peaked at 6\d\.\d MiB of resident memory: mappings 60/);
    includes(findings, `${top.sites[0].name} held`);
    const rows = await reader.download("#resident");
    assert.match(reader.downloaded, /^resident_.*footprint.*_process_peak.tsv$/);
    assert.deepEqual(
      rows.map((row) => [row.Holder, Number(row["Resident (bytes)"])]),
      top.rows.map((site) => [site.name, site.bytes]),
    );
    const [band] = await reader.spotsOf("#account canvas", [157, 231, 194], 5);
    await reader.page.mouse.move(band.x, band.y + 5);
    assert.match(await reader.text("#tip"), /^Census at .*mappings: .*files: /s);

    await reader.press("#account", "End");
    await reader.page.waitForURL(/rss=end/);
    includes(await reader.text("#account"), "At the exit");

    assert.match(findings, /Unseen\S*hog\S* ran unrecorded: it is statically linked.*Link it/);
    includes(await reader.text("#table-of-runs"), "not all was seen");
    const plain = await browser.newPage({ javaScriptEnabled: false });
    await plain.goto(reader.url);
    assert.match(await plain.innerText("dl"), /ran unrecorded.*The process peaked at/s);
  },

  /** Of ten GPUs, number 2 leaks. */
  async members(reader) {
    includes(await reader.text("#findings"), ask("trend", input).reason);
    const rows = await reader.download("#table-of-series");
    assert.deepEqual(
      Object.values(rows[0]),
      ["GPU 2", "grows", 1000, 4900, 4900, 8000, "40"].map((cell) =>
        typeof cell === "number" ? `${cell * 2 ** 20}` : cell,
      ),
    );
    assert.deepEqual(
      rows.slice(1).map((row) => row.Trend),
      Array(9).fill("level"),
    );
    includes(await reader.text("#findings"), "reaches the limit of 7.81 GiB in 31 min");
    includes(await reader.text("#detail"), "to 39 min 9 ms");
    includes(await reader.text("nav"), "Series");
    assert.match(await reader.text("#timeline"), /GPU 2.*limit: 7.81 GiB.*leaves out 2/);
  },

  async churn(reader) {
    for (const [sort, name] of [
      ["allocations", "Allocations"],
      ["temporary", "Temporary blocks"],
    ]) {
      await reader.press("#sort", name);
      const top = ask("top", input, "--sort", sort);
      const rows = await reader.download("#holders");
      assert.deepEqual(
        rows.map((row) => [title(row), Number(row.Allocations), Number(row.Temporary)]),
        top.rows.map((site) => [site.name, site.allocations, site.temporary]),
      );
      includes(await reader.hover("#flame button >> nth=0", 0.5), grouped(top[sort]));
      includes(await reader.text("#holders"), "100.0% freed at once");
    }
    await reader.press("#sort", "Live bytes");
    await checkHolders(reader, "--at", "peak");
  },

  async markup(reader) {
    const [site] = await checkHolders(reader, "--at", "peak");
    includes(site.name, "<img src=x");
    await reader.page.click("#holders summary");
    await reader.until("#holders .path > pre", "<img src=x");
    for (const part of ["#findings", "#phases", "#flame", "#stacked", "#command"]) {
      includes(await reader.text(part), "<img src=x");
    }
    includes(await reader.hover("#paired", 0.5), "</script><img src=x");
    includes(await reader.text("#findings"), "5 events went missing");
    assert.equal(await reader.page.locator("img").count(), 0);
    const control = /[^\P{Cc}\n]|\u202e/u;
    includes(await reader.text("#phases"), "\\u{1b}[2J\\u{202e}\\u{7}");
    assert.doesNotMatch(await reader.page.innerText("#findings"), control);
    for (const part of ["main", "#tip"]) assert.doesNotMatch(await reader.text(part), control);
    assert.doesNotMatch((await reader.download("#phases"))[0].Phase, control);
    assert.equal((await reader.download("#phases"))[0].Phase.charAt(0), "'");
  },

  async address(reader, browser) {
    await reader.switchTo("process", { index: 1 });
    await reader.switchTo("pool", "heap");
    await reader.switchTo("pool", "gpu:0");
    await reader.press("#timeline", "Zoom in");
    await reader.press("#moment", "End");
    await reader.page.fill("#holders input", "MiB");
    await reader.press("#holders", "Blocks");
    await reader.page.click("nav a[href='#moment']");
    await reader.page.waitForURL(/^(?=.*section=moment)(?=.*sort)/);
    const view = (own) =>
      own.page.evaluate(() => [
        ...["#switch-process", "#switch-pool", "#holders input"].map(
          (selector) => document.querySelector(selector).value,
        ),
        ...["#detail", "#position", "#holders [aria-sort]"].map(
          (selector) => document.querySelector(selector).textContent,
        ),
        Math.round(document.querySelector("#moment").getBoundingClientRect().top),
      ]);
    const chosen = await view(reader);
    assert.match(chosen.join(), /^rank 1 .*,gpu:0,MiB,Events [1-9].*,At the end.*,Blocks,\d\d$/);

    const colleague = await Reader.open(browser, reader.page.url());
    assert.deepEqual(await view(colleague), chosen);
    await colleague.close();
    await reader.page.reload();
    await reader.settled();
    assert.deepEqual(await view(reader), chosen);
    await reader.page.goBack();
    await reader.until("#findings", "Pool heap peaked");

    await reader.page.goto(`${reader.url}#process=gone.pscope&at=step:1&zoom=x`);
    await reader.until("#findings", "no process gone.pscope");
    await reader.until("#moment [role=alert]", "no moment step:1");
  },

  /** The trace has three segments, each pinned by a block of 512 bytes. */
  async pins(reader) {
    const { pins } = ask("blocks", input, "--at", "end");
    const addresses = pins.map((pin) => `0x${pin.blocks[0].address.toString(16)}`);
    assert.ok(pins.length === 3 && pins.every((pin) => pin.address !== pin.blocks[0].address));
    await reader.press("#moment", "End");
    const rows = await reader.download("#pins");
    assert.deepEqual(
      rows.map((row) => row["Block's address"]),
      addresses,
    );
    assert.equal(rows[0]["Call site"], "app::Cache::insert (cache.cpp:12)");

    for (const width of [1280, 1003, 611]) {
      await reader.page.setViewportSize({ width, height: 900 });
      await reader.page.reload();
      await reader.settled();
      await reader.page.locator("#map canvas").scrollIntoViewIfNeeded();
      const marks = await reader.spotsOf("#map canvas", [217, 122, 0], 7);
      assert.equal(marks.length, 3, `${width}: ${JSON.stringify(marks)}`);
      const pointed = [];
      for (const { x, y } of marks) {
        await reader.page.mouse.move(Math.round(x) + 1, y + 16);
        const tip = await reader.text("#tip");
        assert.match(tip, /^Used: 512 B\n.*\n.*\nPin \d/);
        pointed.push(/At (\w+)/.exec(tip)[1]);
      }
      assert.deepEqual(pointed.toSorted(), addresses.toSorted());
      await reader.page.mouse.down();
      await reader.page.mouse.up();
      includes(await reader.text("#pins [aria-current]"), pointed[2]);
    }
    await reader.press("#pins", addresses[1]);
    includes(await reader.page.innerText("#tip"), `At ${addresses[1]}`);
    assert.ok(await reader.page.isVisible("#tip"));
  },

  /** One line is reached by two paths, with 36 frames of a framework on each side of it. */
  async stacks(reader) {
    await reader.page.fill("#holders input", "_init_group");
    assert.equal(await visibleRows(reader).count(), 1);
    await reader.press("#moment", "End");
    assert.equal(await reader.page.inputValue("#holders input"), "_init_group");
    assert.equal(await visibleRows(reader).count(), 1);
    const label = await reader.text("#flame button:not(.unmatched)");
    assert.match(label, /^_init_group \(adam.py:7\) · [\d.]+ MiB$/);
    await reader.page.fill("#holders input", label);
    assert.equal(await visibleRows(reader).count(), 1);

    await visibleRows(reader).locator("summary").click();
    await reader.until("#holders .path >> nth=1", "_init_group");
    const paths = await reader.page.locator("#holders .path").allInnerTexts();
    assert.match(paths[0], /^30.0 MiB, 75.0% of this row.*\n+.*\ntrain \(train.py:20\)\nmain/);
    assert.match(paths[1], /^10.0 MiB, 25.0% of this row.*\n+_init_group/);
    assert.equal(await reader.text("#holders .path b"), "train (train.py:20)\n");
    await reader.page.click("#holders .path summary");
    await reader.until("#holders .path details pre", "/site-packages/torch/nn/module.py:35");

    // The tooltip goes with Escape, and with a scroll.
    assert.notEqual(await reader.hover("#flame button >> nth=0", 0.5), "");
    await reader.page.keyboard.press("Escape");
    assert.ok(await reader.page.isHidden("#tip"));
    await reader.page.focus("#paired");
    await reader.page.keyboard.press("ArrowRight");
    assert.ok(await reader.page.isVisible("#tip"));
    await reader.page.evaluate(() => scrollBy(0, 20));
    await reader.page.waitForSelector("#tip", { state: "hidden" });
  },

  /** Between short spikes, nothing is live but one block. Each event takes a millisecond. */
  async zooming(reader) {
    await reader.press("#moment", "End");
    const markedAtEnd = await reader.picture("#paired");
    await reader.press("#moment", "Peak");
    assert.notEqual(await reader.picture("#paired"), markedAtEnd);
    await reader.press("#moment", "End");
    await reader.press("#timeline", "Peak");
    await reader.until("#position", "At the peak");
    includes(await reader.text("#timeline .legend"), "Holders shown at the peak");

    const [from, to] = await reader.stretch();
    await reader.press("#timeline", "Time");
    includes(await reader.text("#detail"), `${from / 1000} s to ${to / 1000} s`);
    await reader.press("#timeline", "Events");
    assert.deepEqual(await reader.stretch(), [from, to]);

    // The few instants in view stand as columns, with nothing drawn or read between them.
    const instants = Number(/known at (\d+) instant/.exec(await reader.text("#stacked"))[1]);
    assert.ok(instants > 1 && instants < 8, `${instants}`);
    const columns = await reader.spotsOf("#stacked canvas", [157, 197, 231], 5);
    assert.ok(columns.length > 1 && columns.length <= instants, JSON.stringify(columns));
    includes(await reader.hover("#stacked canvas", 0.4), "Not known here");
  },

  async heap(reader) {
    const findings = await reader.text("#findings dl");
    for (const part of ["per-thread arenas", "export MALLOC_ARENA_MAX=1"]) includes(findings, part);
    const table = await reader.download("#heap-settings");
    const peaks = column(table, "Peak RSS (bytes)");
    const [fix] = ask("why", input).process.fixes;
    assert.ok(peaks.at(-1) - peaks[0] >= fix.saved_bytes * 0.95, `${peaks}`);
    includes(await reader.hover("#heap canvas", 0.5), "MALLOC_ARENA_MAX=1: ");
    includes(await reader.text("#heap-pins"), "open_session");
  },

  async fix(reader, browser) {
    const { line } = ask("why", input).ooms[0].fixes[0];
    await reader.page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
    await reader.page.focus("nav a:visible >> nth=-1");
    await reader.page.keyboard.press("Tab");
    assert.equal(await reader.text(":focus"), line);
    await reader.page.keyboard.press("Tab");
    await reader.page.keyboard.press("Enter");
    await reader.until(":focus", "Copied");
    assert.equal(await reader.page.evaluate(() => navigator.clipboard.readText()), line);

    const plain = await browser.newPage({ javaScriptEnabled: false });
    await plain.goto(reader.url);
    assert.equal(await plain.innerText("pre"), line);
  },
};
