// The panel for a graph that chats: type, record or upload, and hear the reply while it is being written.

import { json } from "../api.js";
import { button, fill, h } from "../dom.js";
import { Player } from "./player.js";
import { record } from "./recorder.js";
import { Turn } from "./turns.js";

export const title = "Voice";
export const suits = (card) => Boolean(card.capabilities?.tasks.includes("chat"));
export const mount = (card) => new ChatPanel(card.capabilities).handle;

class ChatPanel {
  #ready = false;
  #history = [];
  #control = null; // aborts the reply that is being generated
  #player = null; // plays the current reply's audio
  #endRecording = null;

  constructor({ inputs, outputs }) {
    const [hears, speaks] = [inputs.includes("audio"), outputs.includes("audio")];
    this.log = h("ol.turns", { "aria-label": "Conversation" });
    this.text = h("textarea", { rows: 2, "aria-label": "Message", placeholder: "Type a message" });
    this.speak = h("input", { type: "checkbox", checked: speaks });
    this.voice = h("select", { "aria-label": "Voice" }, h("option", {}, "default"));
    this.message = h("p.error", { role: "status" });
    const file = h("input", { type: "file", accept: "audio/*,video/*", hidden: true });
    file.addEventListener("change", () => {
      if (file.files[0]) this.#send(file.files[0]);
      file.value = "";
    });
    this.record = button("Record", () => this.#toggleRecording(), { hidden: !hears });
    this.upload = button("Upload", () => this.#free && file.click(), { hidden: !hears });
    this.send = button("Send", () => this.#submit(), { class: "primary" });
    this.stop = button("Stop", () => this.#stop(), { class: "stop", hidden: true });
    this.text.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#submit();
    });
    const choices = h("div.choices", { hidden: !speaks }, h("label", {}, this.speak, "Speak the reply"), this.voice);
    const buttons = [this.send, this.record, this.upload, this.stop, choices, button("Clear", () => this.#clear())];
    const composer = h("div.composer", {}, this.text, h("div.buttons", {}, buttons), this.message, file);
    const onkeydown = ({ key }) => key === "Escape" && this.#stop();
    this.handle = {
      element: h("div.talk", { onkeydown }, this.log, welcome(hears, speaks), composer),
      setReady: (ready) => {
        this.#ready = ready;
        this.#refresh();
      },
    };
    if (speaks) this.#listVoices().catch((error) => fill(this.message, error.message));
  }

  get #free() {
    return this.#ready && !this.#control;
  }

  async #listVoices() {
    const { voices } = await json("/v1/audio/voices");
    fill(this.voice, voices.map((name) => h("option", { value: name }, name)));
  }

  #submit() {
    return this.#endRecording ? this.#toggleRecording() : this.#send(null);
  }

  async #toggleRecording() {
    if (!this.#free) return;
    const end = this.#endRecording;
    this.#stop();
    try {
      if (end) this.#send(await (await end)()); // stopping twice does no harm
      else await (this.#endRecording = record());
    } catch (error) {
      this.#endRecording = null;
      fill(this.message, error.message);
    }
    this.#refresh();
  }

  async #send(recording) {
    const text = this.text.value.trim();
    if (!this.#free || !(text || recording)) return;
    this.#stop();
    const { signal } = (this.#control = new AbortController());
    const player = (this.#player = this.speak.checked ? new Player() : null);
    const body = player ? { modalities: ["text", "audio"], audio: { voice: this.voice.value, format: "pcm16" } } : {};
    const [turn, history] = [new Turn(text || null, recording), this.#history];
    const follow = () => this.log.scrollTo(0, this.log.scrollHeight);
    this.log.append(turn.element);
    this.text.value = "";
    fill(this.message);
    this.#refresh();
    follow();
    try {
      await turn.run(body, history, player, signal, follow);
    } catch (error) {
      if (!signal.aborted) fill(this.message, error.message);
      if (!turn.answered) this.text.value ||= text;
      if (!turn.answered) turn.reply.remove();
    }
    if (turn.answered) history.push(...turn.messages);
    turn.keep(player?.file());
    this.#control = null;
    this.#refresh();
    follow();
    await player?.played;
    if (player && this.#player === player) this.#hush();
  }

  /** Ends the reply and its audio, and drops a recording. */
  #stop() {
    this.#control?.abort();
    this.#endRecording?.then((end) => end(), () => {});
    this.#endRecording = null;
    this.#hush();
  }

  #hush() {
    this.#player?.close();
    this.#player = null;
    this.#refresh();
  }

  #clear() {
    this.#stop();
    this.#history = [];
    for (const audio of this.log.querySelectorAll("audio")) URL.revokeObjectURL(audio.src);
    fill(this.log);
    fill(this.message);
  }

  #refresh() {
    for (const starter of [this.send, this.record, this.upload]) starter.setAttribute("aria-disabled", !this.#free);
    fill(this.record, this.#endRecording ? "Done" : "Record").classList.toggle("live", !!this.#endRecording);
    this.stop.hidden = !(this.#control || this.#player || this.#endRecording);
  }
}

function welcome(hears, speaks) {
  return h(
    "div.greeting",
    {},
    h("h2", {}, hears ? "Ask aloud, or type" : "Type a message"),
    h("p", {}, speaks ? "The reply starts to play while it is still being written." : "The reply appears as it is written."),
  );
}
