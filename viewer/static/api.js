// Requests to the server. Addresses are relative to the page's, so each carries the token.

const GONE = "The viewer does not answer. Start `slidewise view` again, and open the new address that it prints.";

export function parameters(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));
}

async function request(route, values, signal) {
  const response = await fetch(`api/${route}?${parameters(values)}`, { signal }).catch(() => {
    throw new Error(GONE);
  });
  if (response.ok) return response;
  const { problem } = await response.json().catch(() => ({}));
  throw new Error(problem ?? (response.status === 403 ? GONE : `The server refused this (${response.status}).`));
}

const about = (response) => JSON.parse(response.headers.get("x-about"));

export async function getJson(route, values = {}, signal) {
  return (await request(route, values, signal)).json();
}

/** A table with a row for each tile: `values`, its number of `columns`, and what the legend needs. */
export async function getNumbers(route, values, signal) {
  const response = await request(route, values, signal);
  return { ...about(response), values: new Float32Array(await response.arrayBuffer()) };
}

/** Calls `show` with ever sharper pictures, until the last or until `signal` aborts. */
export async function getPictures(route, values, signal, show) {
  for (let progress = 0; progress < 1 && !signal.aborted; ) {
    const response = await request(route, values, signal);
    const [facts, bitmap] = [about(response), await createImageBitmap(await response.blob())];
    if (!signal.aborted) show(bitmap, facts);
    bitmap.close();
    progress = facts.progress;
  }
}

/** Runs one task at a time: starting another aborts the last, whose failure then means nothing. */
export class Latest {
  #controller = new AbortController();

  constructor(onError) {
    this.onError = onError;
  }

  async run(task = () => {}) {
    this.#controller.abort();
    const { signal } = (this.#controller = new AbortController());
    try {
      await task(signal);
    } catch (error) {
      if (!signal.aborted) this.onError(error.message);
    }
  }
}
