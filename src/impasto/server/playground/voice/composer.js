// The question that is being written, and the choice of voice. The browser keeps both over a reload.

import { json, query } from "../api.js";
import { button, fill, h } from "../dom.js";
import { Store } from "../storage.js";
import { audioOf, releaseAudio } from "./player.js";

export class Composer {
  #model;
  #store;
  #voice; // the user's choice, which the list may not hold yet
  #recording = null;

  constructor(model, speaks, tell) {
    this.#model = model;
    this.#store = new Store(model, "question", tell);
    const { text = "", speak = true, voice = "default" } = this.#store.draft ?? {};
    const oninput = () => this.#saveDraft();
    this.#voice = voice;
    this.text = h("textarea", { rows: 2, "aria-label": "Message", placeholder: "Type a message", enterkeyhint: "send", oninput });
    this.text.value = text;
    this.speak = h("input", { type: "checkbox", checked: speaks && speak, oninput });
    const onchange = () => {
      this.#voice = this.voices.value;
      this.#saveDraft();
    };
    this.voices = h("select", { "aria-label": "Voice", onchange }, h("option", {}, voice));
    this.choices = h("div.choices", { hidden: !speaks }, h("label", {}, this.speak, "Speak the reply"), this.voices);
    this.attachment = h("div.attachment");
  }

  async load() {
    const [entry] = await this.#store.all();
    this.#recording ??= entry?.value ?? null;
    this.#show();
  }

  async listVoices() {
    const { voices } = await json(`/v1/audio/voices${query(this.#model)}`);
    fill(this.voices, voices.map((name) => h("option", { value: name, selected: name === this.#voice }, name)));
  }

  /** Holds a recording until it can be sent, or drops it if given null. */
  async attach(recording) {
    if (!recording && !this.#recording) return;
    this.#recording = recording;
    await (recording ? this.#store.put("recording", recording) : this.#store.clear());
    this.#show();
  }

  /** Empties the composer, and returns its `{text, recording}`. Returns null if it holds no question. */
  take(recording = this.#recording) {
    const text = this.text.value.trim() && this.text.value;
    if (!text && !recording) return null;
    this.text.value = "";
    this.#saveDraft();
    this.attach(null);
    return { text, recording };
  }

  /** Puts back the text of a refused question, ahead of any that has been typed since. */
  giveBack(text) {
    this.text.value = [text, this.text.value].filter(Boolean).join("\n");
    this.#saveDraft();
  }

  #show() {
    const recording = this.#recording;
    releaseAudio(this.attachment);
    const remove = button("Remove", () => {
      this.attach(null);
      this.text.focus();
    });
    fill(this.attachment, recording && [audioOf(recording, "Your recording"), h("span.hint", {}, "Not sent yet"), remove]);
  }

  #saveDraft() {
    this.#store.draft = { text: this.text.value, speak: this.speak.checked, voice: this.#voice };
  }
}
