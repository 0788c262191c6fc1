// Turns the text in a field into the value that a request takes, and back.

import { ApiError } from "../api.js";

/** Returns undefined when blank. Text that is not a number is sent as typed, so that the server names the error. */
export function numberIn(text = "") {
  if (text.trim()) return Number.isFinite(Number(text)) ? Number(text) : text.trim();
}

/** Reads one scale, several with spaces between them, or JSON. A bare comma may be a decimal point. */
export function scalesIn(text, param) {
  if (/^\s*[[{]/.test(text)) return jsonIn(text, param);
  const scales = text.trim().split(/,?\s+/).map((part) => numberIn(part));
  return scales.length > 1 ? scales : scales[0];
}

export function objectIn(text = "", param) {
  const value = text.trim() ? jsonIn(text, param) : {};
  if (value?.constructor === Object) return value;
  throw new ApiError({ message: 'must be a JSON object, such as {"name": 1}', param });
}

function jsonIn(text, param) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new ApiError({ message: `this is not JSON (${error.message})`, param });
  }
}

export function textOf(value) {
  if (value == null || (value.constructor === Object && !Object.keys(value).length)) return "";
  if (Array.isArray(value) && value.every(Number.isFinite)) return value.join(" ");
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}
