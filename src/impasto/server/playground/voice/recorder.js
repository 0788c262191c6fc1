// Records from the microphone.

/** Starts recording. Returns a function that stops, frees the microphone and returns the recording. */
export async function record() {
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or HTTPS; upload a file instead.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone cannot be used (${error.message}); allow it, or upload a file.`);
  });
  const recorder = new MediaRecorder(stream);
  const recording = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  recorder.start();
  return () => {
    if (recorder.state !== "inactive") recorder.stop();
    for (const track of stream.getTracks()) track.stop();
    return recording;
  };
}
