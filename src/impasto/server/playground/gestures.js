// Keyboard shortcuts and double clicks, which behave alike in every panel.

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 24; // a finger lands less exactly than a mouse

/** Calls `submit` on Ctrl+Enter and `cancel` on Esc whenever `panel` is on show, wherever the focus is. */
export function addShortcuts(panel, { submit, cancel }) {
  addEventListener("keydown", (event) => {
    const { key, ctrlKey, metaKey } = event;
    const action = key === "Escape" ? cancel : key === "Enter" && (ctrlKey || metaKey) ? submit : null;
    const isTaken = event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]");
    if (!action || isTaken || !panel.checkVisibility()) return;
    if (action === submit) event.preventDefault(); // or a focused button would be pressed too
    if (!event.repeat) action();
  });
}

// A double click or a double tap on a button counts as one click, anywhere on the page. The first click often moves
// things, so the second would land on the Cancel that has just appeared, or on the next tile's Delete.
let first = null;

function dropSecondClick(event) {
  if (!event.detail) return; // from the keyboard, or from a script
  const target = event.target.closest("button");
  if (first && isRepeat(event, target)) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    first = target && { target, event };
  }
}

/** A browser may count each tap as a first click, so a quick one on something new in the same place counts too. */
function isRepeat({ detail, timeStamp, clientX, clientY }, target) {
  const isQuick = timeStamp - first.event.timeStamp < DOUBLE_CLICK_MS;
  const isNear = Math.hypot(clientX - first.event.clientX, clientY - first.event.clientY) < DOUBLE_CLICK_PIXELS;
  return detail > 1 || (isQuick && isNear && target !== first.target);
}

addEventListener("click", dropSecondClick, { capture: true });
