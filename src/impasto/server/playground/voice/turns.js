// One turn of a chat: the question, and the reply as it streams in.

import { ApiError, events } from "../api.js";
import { button, fill, h } from "../dom.js";
import { newId } from "../storage.js";
import { audioOf } from "./player.js";

const seconds = (value) => `${value.toFixed(2)} s`;

export class Turn {
  /**
   * `data` is all that is kept over a reload: the `text` and `recording` of the question and the words `heard` in it;
   * what the reply `said`, its `audio` and its `figures`; and `cutBy`, which is why it did not finish, or null.
   */
  constructor(data, id = newId()) {
    this.id = id;
    this.data = { heard: null, said: "", audio: null, figures: {}, cutBy: "The page was closed or reloaded.", ...data };
    const { text, recording } = this.data;
    this.question = h("div.bubble.asked", {}, text ? h("p.typed", {}, text) : null, recording && audioOf(recording, "Your question"));
    this.words = h("p.words", {}, this.data.said);
    this.figures = h("dl");
    this.reply = h("div.bubble.reply", {}, this.words, this.figures);
    this.element = h("li", {}, this.question, this.reply);
    for (const [name, value] of Object.entries(this.data.figures)) this.#showFigure(name, value);
  }

  /** Streams the reply. `player` is null for a written one. */
  async run(body, history, player, signal) {
    const started = performance.now();
    const elapsed = () => (performance.now() - started) / 1000;
    const messages = [...history, { role: "user", content: await this.#content() }];
    for await (const event of events("/v1/chat/completions", { ...body, messages, stream: true }, signal)) {
      const [{ delta, finish_reason }] = event.choices;
      if (delta.content) {
        this.#note("First word", seconds(elapsed()));
        this.data.said += delta.content;
        this.words.append(delta.content); // and not replaced, so that a selection in it stays
      }
      if (delta.audio?.data) this.#note("First audio", seconds(elapsed() + player.add(delta.audio.data)));
      if (!finish_reason) continue;
      this.#note("Whole reply", seconds(elapsed()));
      if (finish_reason === "length") this.#note("Cut short by", "the token limit");
      this.data.cutBy = null;
      if (this.data.recording) this.data.heard = event.input_transcript ?? null;
    }
    if (this.data.cutBy) throw new ApiError({ message: "The stream ended early.", code: "unreachable" });
  }

  /** Shows what is known only once the turn is over. An unfinished turn gets a button that calls `askAgain`. */
  end(askAgain) {
    const { heard, said, audio, cutBy } = this.data;
    if (heard !== null) this.question.append(h("p.heard", {}, `Heard: ${heard || "nothing"}`));
    if (audio) this.figures.before(audioOf(audio, "The reply"));
    if (!said) this.words.remove();
    if (!said && !audio) this.reply.remove();
    if (said && !cutBy) return;
    const verdict = h("strong", {}, said ? "Not finished." : "Not answered.");
    const cause = cutBy ?? "The model said nothing.";
    this.element.append(h("div.unfinished", {}, h("p", {}, verdict, " ", cause), button("Ask again", askAgain)));
  }

  /** Returns this turn as history for later requests. A question with no answer is left out. */
  async messages() {
    if (!this.data.said) return [];
    return [
      { role: "user", content: await this.#content() },
      { role: "assistant", content: this.data.said },
    ];
  }

  /** The typed text is always a part of its own. A transcript replaces its recording, to save transcribing it again. */
  async #content() {
    const { text, recording, heard } = this.data;
    const parts = text ? [{ type: "text", text }] : [];
    if (!recording) return parts;
    if (heard !== null) return [...parts, { type: "text", text: heard }];
    return [...parts, { type: "audio_url", audio_url: { url: await dataUrlOf(recording) } }];
  }

  #note(name, value) {
    if (name in this.data.figures) return;
    this.data.figures[name] = value;
    this.#showFigure(name, value);
  }

  #showFigure(name, value) {
    this.figures.append(h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  }
}

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("The browser could not read a recording."));
    reader.readAsDataURL(new Blob([blob])); // with no type, as a recorder's may hold a comma
  });
}
