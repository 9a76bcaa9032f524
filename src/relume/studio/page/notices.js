// Messages over the picture. An error stays until it is dismissed, and a note goes by itself.

import { $, element, iconButton } from "./dom.js";

const NOTE_MILLISECONDS = 9000;
const MOST = 5;

function show(text, className) {
  const list = $("notices");
  for (const old of [...list.children]) if (old.textContent === text) old.remove();
  const notice = element("li", { className }, element("p", {}, text));
  if (className === "error") notice.firstChild.role = "alert";
  notice.append(iconButton("close", "Dismiss", () => notice.remove()));
  list.append(notice);
  if (list.children.length > MOST) list.firstChild.remove();
  return notice;
}

export const showError = (error) => show(error.message, "error");

export function showNote(text) {
  const notice = show(text, "note");
  setTimeout(() => notice.remove(), NOTE_MILLISECONDS);
}

export const dismissNotices = () => $("notices").replaceChildren();
