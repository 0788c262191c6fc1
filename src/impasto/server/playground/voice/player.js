// Plays a reply's audio chunks one after another, as they arrive. Only one reply or recording is heard at a time.

import { h } from "../dom.js";

const RATE = 24000; // of pcm16
const LEAD = 0.02; // seconds, so that a chunk's start is not cut off

let heard = null; // the Player or audio element that started last, in any model's panel

function takeOver(source) {
  if (heard !== source) heard?.pause();
  heard = source;
}

/** Silences whatever plays. */
export const silence = () => takeOver(null);

export function audioOf(blob, label) {
  const onplay = ({ target }) => takeOver(target);
  return h("audio", { controls: true, src: URL.createObjectURL(blob), "aria-label": label, onplay });
}

/** Frees the files of the audio elements inside `element`. */
export function releaseAudio(element) {
  for (const audio of element.querySelectorAll("audio")) URL.revokeObjectURL(audio.src);
}

export class Player {
  #context = new AudioContext({ sampleRate: RATE }); // must be created after a click, or the browser keeps it silent
  #chunks = [];
  #end = 0;
  #playing = Promise.resolve();
  #paused = Promise.withResolvers();

  constructor() {
    takeOver(this);
  }

  /** Keeps a chunk and queues it. Returns the seconds until it plays, or 0 if it will not. */
  add(base64) {
    const chunk = new Int16Array(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
    this.#chunks.push(chunk);
    if (!this.#context) return 0;
    const buffer = new AudioBuffer({ length: chunk.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(chunk, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    const now = this.#context.currentTime;
    const start = this.#end > now ? this.#end : now + LEAD;
    this.#playing = new Promise((resolve) => (source.onended = resolve));
    source.connect(this.#context.destination);
    source.start(start);
    this.#end = start + buffer.duration;
    return start - now;
  }

  /** Waits until every queued chunk has played, or the player has been paused. */
  async finish() {
    await Promise.race([this.#playing, this.#paused.promise]);
    this.pause();
  }

  /** Falls silent for good. Later chunks still go into the file. */
  pause() {
    this.#context?.close();
    this.#context = null;
    this.#paused.resolve();
  }

  /** Returns all the audio as a WAV file, or null. */
  file() {
    const size = this.#chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
    const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(RATE, 2 * RATE), Uint16Array.of(2, 16)];
    const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", ...format, "data", Uint32Array.of(size)];
    return size ? new Blob([...header, ...this.#chunks], { type: "audio/wav" }) : null;
  }
}
