// Keeps what is in the form over a reload: its text in the store's draft, and each input's files in an entry.

import { Store } from "../storage.js";

/** All tabs share the entries, so this tells whether an entry still holds the files of this tab's draft. */
const summaryOf = (files) => JSON.stringify(files.map(({ name, size }) => [name, size]));

export class Draft {
  #store;
  #awaited = {}; // the inputs whose files are still being read back

  constructor(model, tell) {
    this.#store = new Store(model, "draft", tell);
  }

  /** Saves the form's text, and the files of the inputs in `changed`. */
  save(form, changed = []) {
    const [settings, inputs] = [form.readAll(), { ...this.#awaited }];
    for (const name of Object.keys(form.inputs)) {
      const files = settings[name];
      delete settings[name];
      if (files.length) inputs[name] = summaryOf(files);
      if (changed.includes(name)) files.length ? this.#store.put(name, files) : this.#store.remove(name);
    }
    this.#store.draft = { settings, inputs };
  }

  /** Fills in the text at once, and then the files. Returns the choices that the server no longer offers. */
  async restore(form) {
    const draft = this.#store.draft;
    if (!draft) return [];
    const lost = form.write(draft.settings);
    this.#awaited = draft.inputs;
    const kept = await this.#store.all();
    for (const name of Object.keys(draft.inputs).filter((name) => form.inputs[name]?.get().length === 0)) {
      const entry = kept.find(({ id }) => id === name);
      if (entry && summaryOf(entry.value) === draft.inputs[name]) form.writeFiles(name, entry.value);
      else form.showMissing([name]);
    }
    this.#awaited = {};
    return lost;
  }
}
