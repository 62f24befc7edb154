// Where the values come from: this file, or the server that sent it.

/** @param {string} id */
async function unpack(id) {
  const text = document.getElementById(id)?.textContent;
  if (!text) return null;
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}

/** @param {string} path @param {Record<string, string | number>} parameters */
async function ask(path, parameters) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(parameters)) query.set(name, `${value}`);
  const response = await fetch(`${path}?${query}`).catch(() => null);
  if (!response?.ok) throw new Error("the server no longer answers");
  const answer = await response.json();
  if (answer.error) throw new Error(answer.error);
  return answer;
}

/** @returns {Promise<Index>} */
export const embeddedIndex = () => unpack("data-index");

/** Also has the server read running traces anew. @returns {Promise<Index>} */
export const freshIndex = () => ask("/index", {});

/** One pool of one trace. */
export class Source {
  /** @param {boolean} isServed @param {number} run @param {number} pool */
  constructor(isServed, run, pool) {
    this.isServed = isServed;
    this.which = { run, pool };
  }

  /** @returns {Promise<View | null>} Null if the file had no room for it. */
  view() {
    const { run, pool } = this.which;
    return this.isServed ? ask("/view", this.which) : unpack(`data-${run}-${pool}`);
  }

  /** @param {Axis} axis @param {number} from @param {number} to @returns {Promise<Zoom>} */
  window(axis, from, to) {
    return ask("/window", { ...this.which, axis, from: Math.floor(from), to: Math.ceil(to) });
  }

  /** @param {string} at @returns {Promise<MomentView>} */
  moment(at) {
    return ask("/moment", { ...this.which, at });
  }
}
