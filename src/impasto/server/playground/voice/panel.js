// The panel for a graph that chats: type, record or upload, and hear the reply while it is being written.

import { button, fill, h } from "../dom.js";
import { addShortcuts } from "../gestures.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { failureOf, refusalOf } from "./errors.js";
import { Player, silence } from "./player.js";
import { Recorder } from "./recorder.js";
import { Turn } from "./turns.js";

export const title = "Voice";
export const suits = (card) => Boolean(card.capabilities?.tasks.includes("chat"));
export const mount = (card) => new ChatPanel(card);

const NOT_READY = "The model cannot take a question just now. Yours is kept here, to send when it is ready.";
const NO_VOICES = "The list of voices could not be read.";

class ChatPanel {
  #card;
  #ready = false;
  #isLoaded = false; // whether the stored turns are in, which a question needs as its history
  #control = null; // aborts the reply that is being generated
  #player = null; // plays the current reply's audio
  #recorder = null;
  #afterRecording = "keep"; // or "send", or "drop"

  constructor(card) {
    this.#card = card;
    const [hears, speaks] = [card.capabilities.inputs.includes("audio"), card.capabilities.outputs.includes("audio")];
    const warning = h("p.warning", { role: "status" });
    const tell = (text) => fill(warning, text);
    this.conversation = new Conversation(card.id, greeting(hears, speaks), tell);
    this.composer = new Composer(card.id, speaks, tell);
    this.message = h("p.error", { role: "status" });

    const file = h("input", { type: "file", accept: "audio/*,video/*", hidden: true });
    file.addEventListener("change", () => this.#upload(file));
    this.record = button("Record", () => (this.#recorder ? this.#submit() : this.#record()), { hidden: !hears });
    this.upload = button("Upload", () => this.#recorder || file.click(), { hidden: !hears });
    this.stop = button("Stop", () => this.#stop(), { class: "stop", hidden: true });
    this.send = button("Send", () => this.#submit(), { class: "primary" });
    const { text, attachment, choices } = this.composer;
    const tools = h("div.tools", {}, choices, button("Clear", () => this.#clear(), { title: "Forget this conversation" }));
    const buttons = h("div.buttons", {}, this.record, this.upload, h("span"), this.stop, this.send);
    const composer = h("div.composer", {}, attachment, text, this.message, warning, buttons, file);
    this.element = h("div.talk", {}, tools, this.conversation.element, composer);

    text.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) this.#submit();
    });
    addShortcuts(this.element, { submit: () => this.#submit(), cancel: () => this.#stop() });
    Promise.all([this.conversation.load((turn) => this.#askAgain(turn)), this.composer.load()]).then(() => {
      this.#isLoaded = true;
      this.#refresh();
    });
    this.#refresh();
  }

  setReady(ready) {
    this.#ready = ready;
    if (ready) this.#say("");
    if (ready && !this.composer.choices.hidden) this.composer.listVoices().catch(() => this.#say(NO_VOICES));
    this.#refresh();
  }

  show() {
    this.conversation.restorePlace();
  }

  /** The microphone must not stay on where its button cannot be seen. */
  hide() {
    this.#endRecording("keep");
  }

  get #isFree() {
    return this.#ready && this.#isLoaded && !this.#control;
  }

  #submit() {
    if (this.#recorder) this.#endRecording("send");
    else this.#offer();
  }

  /** Sends what the composer holds, with `recording` if there is one. If it cannot be sent now, it stays there. */
  async #offer(recording) {
    if (this.#isFree) {
      const question = this.composer.take(recording);
      return question && this.#ask(question);
    }
    if (recording) await this.composer.attach(recording);
    if (!this.#ready) this.#say(NOT_READY);
  }

  async #upload(input) {
    const [file] = input.files;
    input.value = "";
    if (!file) return;
    if (!file.size) return this.#say(`“${file.name}” is empty. Choose another file.`);
    // A server may hang up on a body that is too large before the browser reads why. Base64 adds a third.
    const most = this.#card.limits.max_body_mb * 0.75;
    if (file.size > most * 2 ** 20) {
      return this.#say(`“${file.name}” is too large, as the server takes files of up to ${+most.toPrecision(3)} MB.`);
    }
    try {
      this.#offer(new File([await file.arrayBuffer()], file.name, { type: file.type })); // the original may be moved
    } catch {
      this.#say(`The browser could not read “${file.name}”. Choose another file.`);
    }
  }

  async #record() {
    this.#stop();
    this.#say("");
    this.#recorder = new Recorder();
    this.#afterRecording = "keep"; // if it ends by itself
    this.#refresh();
    const audio = await this.#recorder.audio.catch((error) => this.#say(error.message));
    this.#recorder = null;
    if (audio && this.#afterRecording === "send") this.#offer(audio);
    if (audio && this.#afterRecording === "keep") this.composer.attach(audio);
    if (audio === null && this.#afterRecording === "send") this.#say("Nothing was recorded. Speak before you press Done.");
    this.#refresh();
  }

  #endRecording(then) {
    this.#afterRecording = then;
    this.#recorder?.end();
  }

  #askAgain(turn) {
    if (!this.#isFree || this.#recorder) return;
    const { text, recording } = turn.data;
    this.conversation.remove(turn);
    this.#ask({ text, recording });
  }

  async #ask(question) {
    const { signal } = (this.#control = new AbortController());
    const { speak, voices } = this.composer;
    silence();
    const player = (this.#player = speak.checked ? new Player() : null);
    const spoken = player && { modalities: ["text", "audio"], audio: { voice: voices.value, format: "pcm16" } };
    const turn = new Turn(question);
    let [history, refusal] = [[], null];
    this.#say("");
    this.#refresh();
    try {
      [history] = await Promise.all([this.conversation.history(), this.conversation.add(turn)]);
      await turn.run({ model: this.#card.id, ...spoken }, history, player, signal);
    } catch (error) {
      refusal = signal.aborted ? null : refusalOf(error, question.recording, history);
      turn.data.cutBy &&= signal.aborted ? "You stopped it." : (refusal ?? failureOf(error));
    }
    turn.data.audio = player?.file() ?? null;
    if (this.conversation.has(turn)) await (refusal && !turn.data.said ? this.#giveBack(turn, refusal) : this.#keep(turn));
    this.#control = null;
    this.#refresh();
    await player?.finish();
    if (this.#player === player) this.#player = null;
    this.#refresh();
  }

  async #keep(turn) {
    await this.conversation.save(turn);
    turn.end(() => this.#askAgain(turn));
  }

  /** Returns a refused question to the composer. A file can be chosen again, but a recording has no other copy. */
  async #giveBack(turn, refusal) {
    const { text, recording } = turn.data;
    await this.conversation.remove(turn);
    this.composer.giveBack(text);
    if (recording && !recording.name) this.composer.attach(recording);
    this.#say(refusal);
    if (!this.composer.choices.hidden) this.composer.listVoices().catch(() => {}); // the voice may be what was refused
  }

  /** Ends the reply and its audio, and drops a recording that is under way. */
  #stop() {
    this.#control?.abort();
    this.#endRecording("drop");
    silence();
  }

  #clear() {
    if (!this.#isLoaded) return;
    this.#stop();
    this.conversation.clear();
    this.#say("");
  }

  #say(text) {
    fill(this.message, text || null);
  }

  /** Updates the buttons. They use aria-disabled, since a disabled button would lose the keyboard's focus. */
  #refresh() {
    const isRecording = Boolean(this.#recorder);
    const isIdle = !(this.#control || this.#player || isRecording);
    this.send.setAttribute("aria-disabled", !this.#isFree && !isRecording);
    this.upload.setAttribute("aria-disabled", isRecording);
    fill(this.record, isRecording ? "Done" : "Record").classList.toggle("live", isRecording);
    if (isIdle && document.activeElement === this.stop) this.send.focus();
    this.stop.hidden = isIdle;
    this.element.classList.toggle("free", this.#isFree && !isRecording);
  }
}

function greeting(hears, speaks) {
  return h(
    "div.greeting",
    {},
    h("h2", {}, hears ? "Ask aloud, or type" : "Type a message"),
    h("p", {}, speaks ? "The reply starts to play while it is still being written." : "The reply appears as it is written."),
    h("p.keys", {}, h("kbd", {}, "Enter"), " sends, and ", h("kbd", {}, "Esc"), " stops."),
  );
}
