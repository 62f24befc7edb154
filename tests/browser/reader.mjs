// A reader of the report: headless Chromium, and what a person does with the page.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const tools = new URL("../../target/tools/page/", import.meta.url);
const { chromium } = createRequire(tools)("playwright-core");

/** The answer of a poolscope command. */
export function ask(...words) {
  const options = { stdio: ["ignore", "pipe", "ignore"], maxBuffer: 1 << 30 };
  return JSON.parse(execFileSync(process.env.POOLSCOPE, [...words, "--json"], options));
}

const children = [];

/** Starts a poolscope command, and waits for its first line of output or for its end. */
export async function start(...words) {
  const child = spawn(process.env.POOLSCOPE, words, { stdio: ["pipe", "pipe", "ignore"] });
  children.push(child);
  for await (const line of createInterface(child.stdout)) return { child, line };
  return { child };
}

export function stopChildren() {
  for (const child of children.splice(0)) {
    child.stdin.end();
    child.kill();
  }
}

export const grouped = (number) => number.toLocaleString("en-US");

export function includes(text, part) {
  assert.ok(text.includes(part), `no ${JSON.stringify(part)} in: ${text}`);
}

export function launch() {
  const executablePath = process.env.POOLSCOPE_TEST_BROWSER;
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

export class Reader {
  errors = [];
  requests = [];

  static async open(browser, url, options = {}) {
    const reader = new Reader();
    const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, ...options });
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => reader.errors.push(error.stack));
    page.on("console", (message) => reader.errors.push(message.text()));
    page.on("request", (request) => reader.requests.push(request.url()));
    Object.assign(reader, { page, url });
    await page.goto(url);
    await reader.settled();
    return reader;
  }

  async settled() {
    const ready = this.page.waitForSelector('main[aria-busy="false"]');
    const broken = this.page.waitForEvent("pageerror").catch(() => {});
    if (this.errors.length === 0) await Promise.race([ready, broken]);
    assert.deepEqual(this.errors, []);
  }

  text(selector) {
    return this.page.textContent(selector);
  }

  until(selector, text) {
    return this.page.locator(selector, { hasText: text }).waitFor();
  }

  sections() {
    return this.page.$$eval("section", (all) => all.map((section) => section.id));
  }

  press(within, name) {
    return this.page.locator(within).getByRole("button", { name, exact: true }).click();
  }

  async switchTo(what, option) {
    await this.page.selectOption(`#switch-${what}`, option);
    await this.settled();
  }

  /** Moves the pointer to shares of an element's width and height, and reads the tip. */
  async hover(selector, across, down = 0.7) {
    await this.page.locator(selector).scrollIntoViewIfNeeded();
    const { x, y, width, height } = await this.page.locator(selector).boundingBox();
    await this.page.mouse.move(x + width * across, y + height * down);
    return (await this.page.isVisible("#tip")) ? this.text("#tip") : "";
  }

  async drag(selector, from, to) {
    await this.hover(selector, from);
    await this.page.mouse.down();
    await this.hover(selector, to);
    await this.page.mouse.up();
  }

  /** The first and the last event that the chart shows. */
  async stretch() {
    const ids = /^Events ([\d,]+) to ([\d,]+)/.exec(await this.text("#detail")).slice(1);
    return ids.map((id) => Number(id.replaceAll(",", "")));
  }

  picture(selector) {
    return this.page.$eval(selector, (canvas) => canvas.toDataURL());
  }

  /** The separate patches of a canvas in which `least` pixels side by side have this color, and
   * are more than half opaque. Gives the place of the middle of each one's top, in the window. */
  spotsOf(selector, color, least) {
    const find = (canvas, [color, least]) => {
      const { data, width } = canvas
        .getContext("2d")
        .getImageData(0, 0, canvas.width, canvas.height);
      const [box, spots] = [canvas.getBoundingClientRect(), []];
      for (let [at, run] = [0, 0]; at < data.length / 4; at++) {
        const isLike = (part, index) => Math.abs(data[4 * at + index] - part) < 6;
        if (color.every(isLike) && data[4 * at + 3] > 140) {
          run++;
          continue;
        }
        const [x, y] = [box.left + (at % width) - run / 2, box.top + Math.floor(at / width)];
        const above = spots.find((own) => Math.abs(own.x - x) < 12 && y - own.bottom < 16);
        if (run >= least && above) above.bottom = y;
        else if (run >= least) spots.push({ x, y, bottom: y });
        run = 0;
      }
      return spots;
    };
    return this.page.$eval(selector, find, [color, least]);
  }

  /** Downloads a table, and gives its rows as objects. */
  async download(table) {
    const [file] = await Promise.all([
      this.page.waitForEvent("download"),
      this.press(table, "Download TSV"),
    ]);
    this.downloaded = file.suggestedFilename();
    const lines = readFileSync(await file.path(), "utf8")
      .replace(/\n$/, "")
      .split("\n");
    const [names, ...rows] = lines.map((line) => line.split("\t"));
    for (const row of rows) assert.equal(row.length, names.length);
    return rows.map((row) => Object.fromEntries(names.map((name, at) => [name, row[at]])));
  }

  /** Checks that the page logged nothing, fits its window, and asked nobody else for anything. */
  async close() {
    assert.deepEqual(this.errors, []);
    assert.ok(await this.page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
    const own = this.url.startsWith("http")
      ? `${new URL(this.url).origin}/`
      : this.url.split("#")[0];
    const isForeign = (url) => !url.startsWith(own) && !/^(blob|data):/.test(url);
    assert.deepEqual(this.requests.filter(isForeign), []);
    await this.page.close();
  }
}
