// Who is signed in. The browser's own dialog asks for the key, so no script ever sees it.

import { address, json } from "./api.js";
import { button, fill, h } from "./dom.js";

/** Returns `{name, admin, needs_key, started_at, cards}`. `cards` is a digest of /v1/models, or null before it has any. */
export const readSession = () => json("/playground/session");

export function showAccount({ name, needs_key }, beforeSignOut) {
  const who = h("span", {}, name ? ["Signed in as ", h("strong", {}, name)] : "Signed in with the server's key");
  const leave = button("Sign out", () => {
    beforeSignOut();
    signOut();
  });
  fill(document.querySelector("#account"), needs_key && [who, leave]);
}

/** Makes the browser remember a placeholder in place of the key. Only XMLHttpRequest can offer it one. */
function signOut() {
  const request = new XMLHttpRequest();
  request.open("GET", address("/playground/sign-out"), true, "signed-out", "-");
  request.onloadend = reloadSignedOut;
  request.send();
}

/** The browser asks first if work would be lost, so a user who chooses to stay needs a way to go on later. */
export function reloadSignedOut() {
  fill(document.querySelector("main"), signInAgain("You are signed out"));
  location.reload();
}

export const keyRefusal = () => signInAgain("Your key is no longer accepted", "It may have been changed or revoked. ");

function signInAgain(heading, cause) {
  return h(
    "div.placeholder",
    { role: "alert" },
    h("h2", {}, heading),
    h("p", {}, cause, "Your work is kept, and returns when you sign in with a key of the same name."),
    button("Sign in again", () => location.reload(), { class: "primary" }),
  );
}
