// Says in the user's words why a question was refused or not answered. The server's messages name fields of its API.

import { sentence } from "../api.js";

const FAILURES = {
  unreachable: "The connection to the server was lost.",
  worker_died: "The model's process stopped.",
  queue_full: "The server was too busy.",
};
const TOO_LONG = "The conversation is too long for this model. Shorten your message, or press Clear to start again.";

/** Returns why the server will not take a question as it stands, or null if the fault is not the question's. */
export function refusalOf({ code, param, message }, recording, history) {
  const subject = recording?.name ? `“${recording.name}”` : "The recording";
  if (code === "body_too_large") {
    const limit = message.match(/[\d.]+ MB/)[0];
    const remedy = history.length ? "Send less, or press Clear to start again." : "Send less.";
    return `${recording ? subject : "The conversation"} is too large to send, as the server takes ${limit} at once. ${remedy}`;
  }
  if (!param || !["invalid_value", "request_too_large"].includes(code)) return null;
  const reason = message.replace(`${param}: `, "").replace(/; (\w)/, (_, letter) => `. ${letter.toUpperCase()}`);
  const limit = reason.match(/limit (?:of|is) ([\d.]+ (?:seconds|characters))/)?.[1];
  const [, index] = param.match(/^messages\[(\d+)\].*audio/) ?? [];
  if (index && reason.startsWith("takes the request's audio")) {
    return `This conversation's recordings are over the limit of ${limit} in all. Press Clear to start again.`;
  }
  if (index && index < history.length) return `An earlier recording ${reason.split(". ")[0]}. Press Clear to start again.`;
  if (index) return sentence(`${subject} ${reason}`);
  if (param === "audio.voice") return "The server no longer has that voice. Choose another.";
  if (/^max_\w*tokens$/.test(param) || reason.endsWith("Shorten them")) {
    return limit ? TOO_LONG.replace(".", `, whose limit is ${limit}.`) : TOO_LONG;
  }
  return `The model cannot take this message. ${sentence(reason)}`;
}

/** Returns why a reply failed. It stays beside the turn, so it is in the past tense where it can be. */
export const failureOf = ({ code, message }) => FAILURES[code] ?? sentence(message);
