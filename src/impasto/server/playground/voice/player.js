// Plays a reply's audio chunks one after another, as they arrive.

const RATE = 24000; // of pcm16
const LEAD = 0.02; // seconds, so that a chunk's start is not cut off

export class Player {
  #context = new AudioContext({ sampleRate: RATE }); // must be created during a click, or the browser keeps it silent
  #chunks = [];
  #end = 0;
  #playing = Promise.resolve();

  /** Queues a chunk, and returns the seconds until it plays. */
  add(base64) {
    const chunk = new Int16Array(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
    this.#chunks.push(chunk);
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

  /** A promise that resolves once every queued chunk has played. */
  get played() {
    return this.#playing;
  }

  close() {
    if (this.#context.state !== "closed") this.#context.close();
  }

  /** Returns all the audio as a WAV file, or null. */
  file() {
    const size = this.#chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
    const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(RATE, 2 * RATE), Uint16Array.of(2, 16)];
    const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", ...format, "data", Uint32Array.of(size)];
    return size ? new Blob([...header, ...this.#chunks], { type: "audio/wav" }) : null;
  }
}
