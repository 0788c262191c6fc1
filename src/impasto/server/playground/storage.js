// What the browser keeps over a reload. Each model has its own stores, and so has each key that signs in.

import { address } from "./api.js";

const DATABASE = `impasto ${address("/")}`; // a proxy may put several servers on one origin
const TABLE = "entries";
const MAX_ENTRIES = 200;
const MAX_BYTES = 256e6;

let keyName = "";
let opening;

/** Says whose work the stores hold that are made from now on. The name is "" on a server with no named keys. */
export function setKeyName(name) {
  keyName = name;
}

/**
 * A list of entries, which may hold blobs at any depth, and one draft, which is JSON.
 * No method throws. When something cannot be kept, `tell(sentence)` is called with words for the user.
 * A reload aborts a write that is under way, so await each change before showing it as done.
 */
export class Store {
  #scope;
  #tell;

  constructor(model, name, tell) {
    this.#scope = [keyName, model, name];
    this.#tell = tell;
  }

  /**
   * The draft is in localStorage, which is synchronous, so even the last keystroke before a reload is kept.
   * Each tab also has a copy of its own, so a new tab starts from the latest draft, and then goes its own way.
   */
  get draft() {
    return this.#read("sessionStorage", "draft") ?? this.#read("localStorage", "draft");
  }

  set draft(value) {
    for (const area of ["sessionStorage", "localStorage"]) this.#write(area, "draft", value);
  }

  /** A value in JSON that lasts over a reload, and that no other tab sees. */
  get note() {
    return this.#read("sessionStorage", "note");
  }

  set note(value) {
    this.#write("sessionStorage", "note", value);
  }

  /** Returns each entry as `{id, value}`, in the order in which they were first put. */
  async all() {
    const entries = await this.#transact((table) => this.#entries(table)).catch(() => []); // `put` reports the fault
    return entries.map(({ id, value }) => ({ id, value }));
  }

  /** Adds or replaces an entry, and drops the oldest ones if the store is then full. Returns whether it was kept. */
  async put(id, value) {
    const bytes = bytesIn(value);
    try {
      if (bytes > MAX_BYTES) throw new RangeError(`it is over ${MAX_BYTES / 1e6} MB`);
      const dropped = await this.#change(async (table) => {
        const entries = await this.#entries(table);
        const order = entries.find((entry) => entry.id === id)?.order ?? (entries.at(-1)?.order ?? 0) + 1;
        const surplus = surplusOf(entries.filter((entry) => entry.id !== id), bytes);
        for (const entry of surplus) table.delete([...this.#scope, entry.id]);
        table.put({ id, value, order, bytes }, [...this.#scope, id]);
        return surplus.length;
      });
      const limits = `${MAX_ENTRIES} items and ${MAX_BYTES / 1e6} MB`;
      if (dropped) this.#tell(`This browser keeps up to ${limits} for a model. A reload will drop the oldest.`);
      return true;
    } catch (error) {
      this.#tell(`This browser cannot keep your latest work, because ${causeOf(error)}. It will be lost on a reload.`);
      return false;
    }
  }

  remove(id) {
    return this.#delete((table) => void table.delete([...this.#scope, id]));
  }

  /** Removes part of an entry, as it is stored now. `rest(value)` returns what stays, or null if nothing does. */
  removePart(id, rest) {
    const key = [...this.#scope, id];
    return this.#delete(async (table) => {
      const entry = await answerTo(table.get(key));
      const value = entry && rest(entry.value);
      if (value) table.put({ ...entry, value, bytes: bytesIn(value) }, key);
      else table.delete(key);
    });
  }

  /** Removes every entry, and leaves the draft. */
  clear() {
    return this.#delete((table) => void table.delete(this.#range));
  }

  /** `area` is a name, since a browser that has its storage turned off throws at the mere mention of it. */
  #read(area, name) {
    try {
      return JSON.parse(window[area].getItem(this.#keyOf(name)));
    } catch {
      return null;
    }
  }

  #write(area, name, value) {
    try {
      window[area].setItem(this.#keyOf(name), JSON.stringify(value));
    } catch (error) {
      this.#tell(`This browser cannot keep your draft, because ${causeOf(error)}. It will be lost on a reload.`);
    }
  }

  #keyOf(name) {
    return JSON.stringify([DATABASE, ...this.#scope, name]);
  }

  /** An array sorts after any string or number, so this covers every id in the scope. */
  get #range() {
    return IDBKeyRange.bound(this.#scope, [...this.#scope, []]);
  }

  async #entries(table) {
    return (await answerTo(table.getAll(this.#range))).sort((a, b) => a.order - b.order);
  }

  async #delete(work) {
    await this.#change(work).catch((error) => {
      this.#tell(`This browser cannot delete its copy, because ${causeOf(error)}.`);
    });
  }

  #change(work) {
    return warnOnLeaving(this.#transact(work));
  }

  /** Runs `work(table)` in a transaction, and returns its result once that has been committed. */
  async #transact(work) {
    const transaction = (await (opening ??= openDatabase())).transaction(TABLE, "readwrite");
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([work(transaction.objectStore(TABLE)), committed]);
    return result;
  }
}

/** Returns the result of `work`, a promise. Until it settles, the browser asks before it leaves or reloads the page. */
export function warnOnLeaving(work) {
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  return work.finally(() => removeEventListener("beforeunload", warn));
}

/** Returns a unique id. `crypto.randomUUID` is missing from a page that is served over plain HTTP. */
export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

async function openDatabase() {
  const request = indexedDB.open(DATABASE, 1);
  request.onupgradeneeded = () => request.result.createObjectStore(TABLE);
  const database = await answerTo(request);
  database.onclose = () => (opening = null); // the user has cleared the site's data
  return database;
}

function answerTo(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Returns the oldest entries, as many as must go to make room for one more of this size. */
function surplusOf(entries, bytes) {
  let total = entries.reduce((sum, entry) => sum + entry.bytes, bytes);
  let count = 0;
  while (entries.length - count >= MAX_ENTRIES || total > MAX_BYTES) total -= entries[count++].bytes;
  return entries.slice(0, count);
}

function bytesIn(value) {
  if (value instanceof Blob) return value.size;
  if (typeof value === "string") return value.length;
  if (!value || typeof value !== "object") return 0;
  return value.byteLength ?? Object.values(value).reduce((sum, part) => sum + bytesIn(part), 0);
}

function causeOf(error) {
  if (error instanceof RangeError) return error.message;
  return error?.name === "QuotaExceededError" ? "its storage is full" : "its storage is turned off or has failed";
}
