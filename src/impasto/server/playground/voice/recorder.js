// Records from the microphone.

const REFUSALS = {
  NotAllowedError: "This page may not use the microphone. Allow it in the browser, or upload a file.",
  NotFoundError: "No microphone was found. Connect one, or upload a file.",
};

/** One recording, which starts as soon as the browser allows it. */
export class Recorder {
  #recorder = null;
  #result = Promise.withResolvers();
  #isEnded = false;

  constructor() {
    this.#start().catch(this.#result.reject);
  }

  /** A promise of the audio, or of null if there is none. It also settles if the microphone is unplugged. */
  get audio() {
    return this.#result.promise;
  }

  /** Ends the recording, even while the browser is still asking for permission. */
  end() {
    this.#isEnded = true;
    if (!this.#recorder) this.#result.resolve(null);
    else if (this.#recorder.state !== "inactive") this.#recorder.stop();
  }

  async #start() {
    if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or HTTPS. Upload a file instead.");
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(({ name, message }) => {
      throw new Error(REFUSALS[name] ?? `The microphone cannot be used (${message}). Upload a file instead.`);
    });
    const release = () => stream.getTracks().forEach((track) => track.stop());
    this.audio.then(release, release);
    if (this.#isEnded) return;
    this.#recorder = new MediaRecorder(stream);
    this.#recorder.ondataavailable = ({ data }) => this.#result.resolve(data.size ? data : null);
    this.#recorder.start();
  }
}
