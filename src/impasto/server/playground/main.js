// The page itself. It polls the server, and shows the chosen model's state and panel.

import { call, json, pause, query, sentence } from "./api.js";
import { button, fill, h } from "./dom.js";
import { readHealth, stateOf } from "./health.js";
import { Panels } from "./panels.js";
import { Picker } from "./picker.js";
import { keyRefusal, readSession, reloadSignedOut, showAccount } from "./session.js";
import { setKeyName } from "./storage.js";

const part = (id) => document.getElementById(id);

class Page {
  #panels = new Panels();
  #keyName;
  #picker = null; // made once the key's name is known, as each key has its own choice
  #health;
  #session = null;
  #cards = [];
  #syncing = null;
  #isCurrent = false; // whether the cards have been checked since the server was last out of reach
  #fault = ""; // why the cards could not be read
  #shown = {}; // what the header and the notice say, so that a screen reader hears only changes
  #isClosed = false;

  async run() {
    while (!this.#isClosed) {
      this.#health = await readHealth();
      const isUp = this.#health.status !== "unreachable";
      this.#isCurrent &&= isUp;
      this.#render();
      // Not awaited, since it lasts for as long as the browser shows its sign-in dialog.
      if (isUp && !this.#isClosed) this.#syncing ??= this.#sync().finally(() => (this.#syncing = null));
      await pause(this.#health.status === "ok" ? 2000 : 1000);
    }
  }

  async #sync() {
    try {
      await this.#follow(await readSession());
      this.#isCurrent = Boolean(this.#session?.cards);
      this.#fault = "";
    } catch (error) {
      if (error.code === "invalid_api_key") this.#close(keyRefusal());
      else if (error.code !== "unreachable") this.#fault = sentence(error.message);
    }
    this.#render();
  }

  /** Catches up with another key, a restart, or a change to the cards. */
  async #follow(session) {
    const before = this.#session;
    if (this.#picker && session.name !== this.#keyName) {
      this.#close(h("div"));
      return reloadSignedOut();
    }
    if (!this.#picker) {
      setKeyName((this.#keyName = session.name));
      this.#picker = new Picker(() => this.#render());
    }
    if (session.needs_key !== before?.needs_key) showAccount(session, () => this.#close(h("div")));
    if (session.started_at !== before?.started_at) this.#panels.setReady(() => false); // the polls may have missed it
    if (session.cards && session.cards !== before?.cards) {
      this.#cards = (await json("/v1/models")).data.filter((card) => !card.alias_of);
      this.#panels.update(this.#cards);
      this.#picker.list(this.#cards);
    }
    this.#session = session;
  }

  #render() {
    if (this.#isClosed) return;
    const card = this.#cards.find(({ id }) => id === this.#picker.chosen);
    if (card) this.#showModel(card);
    this.#picker?.show(this.#health);
    this.#panels.setReady((model) => this.#isCurrent && stateOf(this.#health, model).accepts);
    this.#showState(stateOf(this.#health, card?.id), card?.id);
  }

  #showModel(card) {
    const title = this.#panels.show(card);
    if (!this.#isNew("model", [card.id, card.pipeline, title])) return;
    document.title = `${card.id} · Impasto`;
    fill(part("here"), title);
    fill(part("model"), h("strong", {}, card.id), h("span", {}, card.pipeline));
  }

  #showState({ name, label, tone, text }, model) {
    const canWake = name === "asleep" && Boolean(model && this.#session?.admin);
    if (!this.#isNew("state", [name, model, canWake, this.#fault])) return;
    Object.assign(fill(part("state"), label).dataset, { state: name, tone });
    const words = h("p", {}, text ?? this.#fault, name === "asleep" && !canWake && " An admin can wake it.");
    const wake = () => call(`/wake_up${query(model)}`, { method: "POST" }).catch((error) => fill(words, sentence(error.message)));
    fill(part("notice"), words.textContent !== "" && words, canWake && button("Wake it", wake));
  }

  #isNew(name, facts) {
    const before = this.#shown[name];
    this.#shown[name] = JSON.stringify(facts);
    return this.#shown[name] !== before;
  }

  /** Takes all of this key's work off the page, until it is reloaded. */
  #close(element) {
    this.#isClosed = true;
    this.#panels.setReady(() => false);
    this.#panels.cover(element);
    for (const id of ["model", "account", "notice"]) fill(part(id));
    part("picker").hidden = true;
    Object.assign(fill(part("state"), "Signed out").dataset, { state: "signed_out", tone: "idle" });
  }
}

new Page().run();
