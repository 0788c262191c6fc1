// One turn of a chat: the question, and the reply as it streams in.

import { events } from "../api.js";
import { fill, h } from "../dom.js";

const seconds = (value) => `${value.toFixed(2)} s`;
const audioOf = (blob, label) => h("audio", { controls: true, src: URL.createObjectURL(blob), "aria-label": label });

export class Turn {
  #said = "";
  #heard;
  #facts = {};

  constructor(text, recording) {
    Object.assign(this, { text, recording });
    this.question = h("div.bubble.asked", {}, text && h("p", {}, text), recording && audioOf(recording, "Your question"));
    this.words = h("p.words");
    this.figures = h("dl");
    this.reply = h("div.bubble.reply", {}, this.words, this.figures);
    this.element = h("li", {}, this.question, this.reply);
  }

  /** `player` is null for a written reply. */
  async run(body, history, player, signal, onChange) {
    const started = performance.now();
    const elapsed = () => (performance.now() - started) / 1000;
    this.parts = await partsOf(this.text, this.recording);
    const messages = [...history, { role: "user", content: this.parts }];
    for await (const event of events("/v1/chat/completions", { ...body, messages, stream: true }, signal)) {
      const [{ delta, finish_reason }] = event.choices;
      if (delta.content) {
        this.#note("First word", seconds(elapsed()));
        fill(this.words, (this.#said += delta.content));
      }
      if (delta.audio?.data) this.#note("First audio", seconds(elapsed() + player.add(delta.audio.data)));
      if (finish_reason) this.#note("Whole reply", seconds(elapsed()));
      if (finish_reason === "length") this.#note("Cut short by", "the token limit");
      this.#heard ??= event.input_transcript;
      onChange();
    }
    if (this.#heard !== undefined) this.question.append(h("p.heard", {}, `Heard: ${this.#heard || "nothing"}`));
  }

  /** Adds a player for the audio received so far. */
  keep(file) {
    if (file) this.figures.before(audioOf(file, "The reply"));
  }

  get answered() {
    return Boolean(this.#said);
  }

  /** This turn as history for later requests. A transcript replaces its recording, to save transcribing it again. */
  get messages() {
    const asked = this.#heard === undefined ? this.parts : [this.text, this.#heard].join(" ").trim();
    return [
      { role: "user", content: asked },
      { role: "assistant", content: this.#said },
    ];
  }

  #note(name, value) {
    if (name in this.#facts) return;
    this.#facts[name] = value;
    this.figures.append(h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  }
}

async function partsOf(text, recording) {
  const parts = text ? [{ type: "text", text }] : [];
  if (!recording) return parts;
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(new Blob([recording])); // with no type, as a recorder's may hold a comma
  });
  return [...parts, { type: "audio_url", audio_url: { url } }];
}
