// Where the values come from: this file, or the server that sent it.

/** Control characters, and those that reorder or break a line. */
const UNSAFE = /[\p{Cc}\u2028-\u202e\u2066-\u2069\ufffe\uffff]/gu;
const ESCAPES = /** @type {Record<string, string>} */ ({ "\t": "\\t", "\n": "\\n", "\r": "\\r" });
/** These texts have lines and columns of their own, and the names in them are already escaped. */
const LAID_OUT = ["why_text", "trend_figures"];

/** A copy in which every unsafe character is spelled out, as the commands do in a terminal.
 * @template Value @param {Value} value @returns {Value} */
function harmless(value) {
  const spell = (/** @type {string} */ c) => ESCAPES[c] ?? `\\u{${c.charCodeAt(0).toString(16)}}`;
  if (typeof value === "string") return /** @type {Value} */ (value.replace(UNSAFE, spell));
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return /** @type {Value} */ (value.map(harmless));
  const entries = Object.entries(value).map((own) =>
    LAID_OUT.includes(own[0]) ? own : harmless(own),
  );
  return /** @type {Value} */ (Object.fromEntries(entries));
}

/** @param {string} id */
async function unpack(id) {
  const text = document.getElementById(id)?.textContent;
  if (!text) return null;
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return harmless(await new Response(json).json());
}

/** @param {string} path @param {Record<string, string | number>} parameters */
async function ask(path, parameters) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(parameters)) query.set(name, `${value}`);
  const response = await fetch(`${path}?${query}`).catch(() => null);
  if (!response?.ok) throw new Error("the server does not answer");
  const answer = harmless(await response.json());
  if (answer.error) throw new Error(answer.error);
  return answer;
}

/** @returns {Promise<Index>} */
export const embeddedIndex = () => unpack("data-index");

/** Has the server look for new traces, and read what was added to the others.
 * @returns {Promise<Index>} */
export const freshIndex = () => ask("/index", {});

/** One pool of one trace. */
export class Source {
  /** The last answer of each kind, so that a redrawn page need not ask again.
   * @type {Map<string, {question: string, answer: unknown}>} */
  answers = new Map();

  /** @param {boolean} isServed @param {number} run @param {number} pool */
  constructor(isServed, run, pool) {
    this.isServed = isServed;
    this.which = { run, pool };
  }

  /** @param {string} path @param {Record<string, string | number>} parameters */
  async ask(path, parameters) {
    const answer =
      this.known(path, parameters) ?? (await ask(path, { ...this.which, ...parameters }));
    this.answers.set(path, { question: JSON.stringify(parameters), answer });
    return answer;
  }

  /** The answer, if the server has just given it.
   * @param {string} path @param {Record<string, string | number>} parameters */
  known(path, parameters) {
    const last = this.answers.get(path);
    return last?.question === JSON.stringify(parameters) ? last.answer : undefined;
  }

  /** @param {number} revision The run's. @returns {Promise<View | null>} Null if the file had no room. */
  view(revision) {
    const { run, pool } = this.which;
    return this.isServed ? this.ask("/view", { revision }) : unpack(`data-${run}-${pool}`);
  }

  /** @param {string} at @returns {Promise<MomentView>} */
  async moment(at) {
    if (this.isServed) return this.ask("/moment", { at });
    throw new Error(`this file has no moment \`${at}\`; \`poolscope report --serve\` shows any`);
  }
}
