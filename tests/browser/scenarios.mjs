// Uses reports as a reader would, and compares them with what the commands say.
//
// One browser serves every scenario. Each line of standard input asks for one, as JSON:
// `{"scenario", "url", "input", "directory"}`. Without a URL, the scenario starts its own server.
// Each answer is a line of JSON too: null, or what went wrong. tests/tests/report.rs makes the inputs.

import { createInterface } from "node:readline";
import { setInput } from "./checks.mjs";
import { scenarios as ofFile } from "./file.mjs";
import { launch, Reader, stopChildren } from "./reader.mjs";
import { scenarios as ofServer } from "./served.mjs";

const browser = await launch();

async function play({ scenario, url, input, directory }) {
  process.chdir(directory);
  setInput(input);
  if (!url) return ofServer[scenario](browser);
  const reader = await Reader.open(browser, url);
  await ofFile[scenario](reader, browser);
  await reader.close();
}

for await (const line of createInterface(process.stdin)) {
  const fault = await play(JSON.parse(line)).then(
    () => null,
    (error) => error.stack,
  );
  stopChildren();
  await Promise.all(browser.contexts().map((context) => context.close()));
  process.chdir("/");
  console.log(JSON.stringify(fault));
}
await browser.close();
