// Numbers and names as the commands print them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/** @param {number} value */
const threeDigits = (value) => value.toFixed(value < 9.995 ? 2 : value < 99.95 ? 1 : 0);

/** @param {number} value */
export const count = (value) => Math.round(value).toLocaleString("en-US");

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} share */
export const percent = (share) => `${(share * 100).toFixed(1)}%`;

/** @param {number} value */
export const hex = (value) => `0x${value.toString(16)}`;

/** @param {string} text */
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A path or a pool's name at its start keeps its case. @param {string} text */
export const sentence = (text) =>
  (/^\S*[./\d]/.test(text) ? text : capitalized(text)).replace(/\.?$/, ".");

/** @param {number} bytes */
export function size(bytes) {
  let [value, power] = [bytes, 0];
  for (; value >= 1023.5 && power < UNITS.length - 1; power++) value /= 1024;
  return `${power ? threeDigits(value) : Math.round(value)} ${UNITS[power]}`;
}

/** For ticks and edges: no trailing zeros. @param {number} bytes */
export const roundSize = (bytes) =>
  size(bytes).replace(/^[\d.]+/, (digits) => String(Number(digits)));

/** @param {number} bytes */
export const exactSize = (bytes) =>
  bytes < 1024 ? size(bytes) : `${size(bytes)} (${count(bytes)} B)`;

/** From here on, a time is written in hours and minutes too. */
const LONG_US = 600e6;

/** With enough decimals to tell apart times that differ by `stepUs`.
 * @param {number} timeUs @param {number} stepUs @returns {string} */
export function time(timeUs, stepUs = 1) {
  if (timeUs >= LONG_US || stepUs >= 60e6) {
    const whole = stepUs >= 1e6 ? Math.round(timeUs / 1e6) * 1e6 : timeUs;
    const [hours, minutes, restUs] = [
      Math.floor(whole / 3600e6),
      Math.floor(whole / 60e6) % 60,
      whole % 60e6,
    ];
    const rest = restUs > 0 && time(restUs, Math.min(stepUs, 1e6));
    return (
      [hours && `${count(hours)} h`, minutes && `${minutes} min`, rest].filter(Boolean).join(" ") ||
      "0"
    );
  }
  const [unit, name] = Math.max(timeUs, stepUs) >= 1e6 ? [1e6, "s"] : [1e3, "ms"];
  const maximumFractionDigits = Math.max(0, Math.ceil(Math.log10(unit / stepUs)));
  return `${(timeUs / unit).toLocaleString("en-US", { maximumFractionDigits })} ${name}`;
}
