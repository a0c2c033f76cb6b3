// Requests to the server. Addresses are relative to the page's, so each carries the token.

const GONE = "The viewer does not answer. Start `slidewise view` again, and open the new address that it prints.";

export function parameters(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));
}

async function request(route, values, options) {
  const response = await fetch(`api/${route}?${parameters(values)}`, options).catch(() => {
    throw new Error(GONE);
  });
  if (response.ok) return response;
  const { problem } = await response.json().catch(() => ({}));
  throw new Error(problem ?? (response.status === 403 ? GONE : `The server refused this (${response.status}).`));
}

const about = (response) => JSON.parse(response.headers.get("x-about"));

export async function getJson(route, values = {}, signal) {
  const response = await request(route, values, { signal });
  const content = await response.json();
  signal?.throwIfAborted();
  return content;
}

/** Ask for a change. Without a `body`, the request is finished even if the page is closed meanwhile. */
export async function post(route, values = {}, body) {
  const response = await request(route, values, { method: "POST", body, keepalive: !body });
  return response.json();
}

/** A table with a row for each tile of `slide`: its `values`, its number of `columns`, and what the legend needs. */
export async function getNumbers(route, slide, more, signal) {
  const response = await request(route, { slide: slide.id, version: slide.version, ...more }, { signal });
  const values = new Float32Array(await response.arrayBuffer());
  signal.throwIfAborted();
  return { ...about(response), values };
}

/** Calls `show` with ever sharper pictures, until the last or until `signal` aborts. */
export async function getPictures(route, values, signal, show) {
  let progress = 0;
  while (progress < 1 && !signal.aborted) {
    const response = await request(route, values, { signal });
    const facts = about(response);
    const bitmap = await createImageBitmap(await response.blob());
    if (!signal.aborted) show(bitmap, facts);
    bitmap.close();
    progress = facts.progress;
  }
}

/** Runs one task at a time: starting another aborts the last, whose failure then means nothing. */
export class Latest {
  #controller = new AbortController();

  /** Settles once the newest task has ended, well or not. */
  finished = Promise.resolve();

  constructor(onError) {
    this.onError = onError;
  }

  run(task = () => {}) {
    this.#controller.abort();
    this.#controller = new AbortController();
    this.finished = this.#attempt(task, this.#controller.signal);
  }

  async #attempt(task, signal) {
    try {
      await task(signal);
    } catch (error) {
      if (!signal.aborted) this.onError(error.message);
    }
  }
}
