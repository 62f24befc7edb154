// `node open_time.mjs URL`: prints, as JSON, the seconds from opening a report until it is drawn,
// and those that a zoom then takes.

import { launch, Reader } from "./reader.mjs";

const ROUNDS = 5;
const browser = await launch();
const rounds = [];
for (let round = 0; round < ROUNDS; round++) {
  const reader = await Reader.open(browser, process.argv[2]);
  const times = await reader.page.evaluate(() => {
    const opened = performance.now();
    document.querySelector('[aria-label="Zoom in"]').click();
    return { open_s: opened / 1000, zoom_s: (performance.now() - opened) / 1000 };
  });
  rounds.push(times);
  await reader.close();
}
await browser.close();
console.log(JSON.stringify(rounds));
