// Calls to the server. The browser adds the API key itself, once its user has signed in.

export class ApiError extends Error {
  constructor({ message, param = null, code = null }) {
    super(message);
    Object.assign(this, { param, code });
  }
}

const unreachable = () => new ApiError({ message: "The connection to the server was lost.", code: "unreachable" });
const keyRefused = () => new ApiError({ message: "The server no longer accepts your key.", code: "invalid_api_key" });

/** A seed has 63 bits, which a number would round, so it is kept as text. */
const parse = (text) => JSON.parse(text, (key, value, raw) => (key === "seed" ? (raw?.source ?? `${value}`) : value));

const rootPath = new URL("..", import.meta.url).pathname.slice(0, -1);

/** Returns an absolute URL, since fetch refuses a relative one on a page whose address holds a password. */
export const address = (path) => location.origin + rootPath + path;

/** Returns the query string that names a model, for a route with no body. */
export const query = (model) => `?${new URLSearchParams({ model })}`;

/** Turns one of the server's messages into a sentence. */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");

let isKeyRefused = false; // the browser would put up its sign-in dialog again for each further call

export async function call(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  if (isKeyRefused) throw keyRefused();
  const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const reply = await fetch(address(path), { method, signal, ...json }).catch(() => {
    throw unreachable();
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    isKeyRefused = true;
    throw keyRefused();
  }
  const failure = await reply.json().catch(() => null); // a proxy's error may not be JSON
  throw failure?.error ? new ApiError(failure.error) : new ApiError({ message: `The server answered ${reply.status}.` });
}

export const json = async (path, options) => parse(await (await call(path, options)).text());

/** Yields the server-sent events in the answer to a POST. Aborting closes the connection, which stops the job. */
export async function* events(path, body, signal) {
  const reader = (await call(path, { body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => {
      throw unreachable();
    });
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = parse(line.slice("data: ".length));
      if (event.type === "error") throw new ApiError(event.error);
      yield event;
    }
  }
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
