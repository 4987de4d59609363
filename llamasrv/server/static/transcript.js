// Shows a conversation's messages, with the buttons that copy, edit and retry them.

import { $, button, copyButton, element, patch } from "./dom.js";
import { timingFigure } from "./panels.js";
import { renderMarkdown } from "./server.js";

// A reply that streams is rendered again after a pause of at least this, and of this many times what rendering took.
const MIN_PAUSE_MS = 120;
const PAUSE_FACTOR = 8;
const FOLLOW_PIXELS = 80;

const empty = $("empty");
const views = new WeakMap();
const note = element("p", ["The model no longer sees the messages above."], { className: "hint" });

// Nothing moves while a mouse button is down, or the click would end on something else.
let released = Promise.resolve();
$("log").onmousedown = () => {
  released = new Promise((resolve) => {
    for (const name of ["mouseup", "dragend", "contextmenu", "blur"]) addEventListener(name, () => setTimeout(resolve), { once: true });
  });
};

// Changes the log, and stays at its end if the reader was there.
function following(change) {
  const log = $("log");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function questionView(message, { edit }) {
  const images = message.images.map((src) => element("img", [], { src, alt: "Attached image" }));
  const bubble = element("div", [...images, message.content], { className: "user" });
  const startEditing = () => {
    node.replaceChildren(form);
    field.value = message.content;
    field.focus();
  };
  const [editButton, versions] = [button("Edit", startEditing, { className: "changes" }), element("span")];
  const actions = element("div", [versions, editButton], { className: "actions" });
  const field = element("textarea", [], { ariaLabel: "Edit the message", required: !images.length });
  const cancel = () => (node.replaceChildren(bubble, actions), editButton.focus());
  const form = element("form", [field, button("Cancel", cancel), element("button", ["Send again"])]);
  form.onsubmit = (event) => (event.preventDefault(), edit(message, field.value) && cancel());
  field.onkeydown = (event) => (event.key === "Escape" ? cancel() : submitOnEnter(event));
  const node = element("article", [bubble, actions], { className: "question" });
  return { node, versions, update: () => {} };
}

function progressView({ total, processed }) {
  const bar = element("progress", [], { max: total, value: processed });
  return element("label", [`Reading the conversation: ${processed} of ${total} tokens `, bar], { className: "hint" });
}

function replyView(reply, { retry }) {
  const thought = element("div");
  const reasoning = element("details", [element("summary", ["Reasoning"]), thought], { className: "reasoning" });
  const text = element("div", [], { className: "text" });
  const figure = element("div");
  const [again, versions] = [button("Retry", () => retry(reply), { className: "changes" }), element("span")];
  const buttons = [copyButton("Copy the reply", () => reply.content), again, versions];
  const node = element("article", [reasoning, text, figure, element("div", buttons, { className: "actions" })]);
  node.className = "assistant";
  let [shown, isRendering] = ["", false];

  function showText(content, html) {
    text.classList.toggle("plain", html === null);
    // The server has sanitized it, and the page's security policy would run no script in it either.
    const wanted = element("div", [], html === null ? { textContent: content } : { innerHTML: html });
    for (const block of wanted.querySelectorAll("pre")) {
      const copy = copyButton("Copy the code", () => copy.nextSibling.textContent.replace(/\n$/, ""));
      const frame = element("div", [copy], { className: "code" });
      block.replaceWith(frame);
      frame.append(block);
    }
    patch(text, wanted);
  }

  function showRest() {
    reasoning.hidden = !reply.reasoning;
    if (reply.isPending) reasoning.open = !reply.content;
    thought.textContent = reply.reasoning.trim();
    figure.replaceChildren(reply.isPending && reply.progress ? progressView(reply.progress) : timingFigure(reply));
    node.ariaBusy = String(Boolean(reply.isPending) || shown !== reply.content);
  }

  async function update() {
    if (isRendering) return;
    isRendering = true;
    do {
      const [content, start] = [reply.content, performance.now()];
      const html = content === shown ? undefined : await renderMarkdown(content);
      await released;
      following(() => {
        if (html !== undefined) showText((shown = content), html);
        showRest();
      });
      const pause = Math.min(1000, Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * (performance.now() - start)));
      if (reply.isPending) await new Promise((resolve) => setTimeout(resolve, pause));
    } while (node.ariaBusy === "true" && node.isConnected);
    isRendering = false;
  }

  showText(reply.content, null);
  showRest();
  return { node, versions, update };
}

export function submitOnEnter(event) {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

// Shows the buttons that lead to a message's other versions, which edits and retries have made.
function showVersions(node, message, all, choose) {
  const index = all.indexOf(message);
  const step = (label, ariaLabel, other) =>
    button(label, () => choose(other), { ariaLabel, disabled: !other, className: "changes" });
  const place = `${index + 1} of ${all.length}`;
  if (node.place === place) return;
  node.place = place;
  const parts = [step("‹", "Previous version", all[index - 1]), place, step("›", "Next version", all[index + 1])];
  node.replaceChildren(...(all.length > 1 ? parts : []));
}

// `actions` has the functions `edit(question, text)`, `retry(reply)`, `versions(message)` and `choose(message)`.
export function showConversation(messages, forgotten, actions) {
  const shown = messages.map((message, index) => {
    if (!views.has(message)) views.set(message, (message.role === "user" ? questionView : replyView)(message, actions));
    const view = views.get(message);
    view.node.classList.toggle("forgotten", index < forgotten);
    showVersions(view.versions, message, actions.versions(message), actions.choose);
    return view;
  });
  const nodes = [empty, ...shown.map((view) => view.node)];
  if (forgotten) nodes.splice(forgotten + 1, 0, note);
  if (nodes.length !== $("log").children.length || nodes.some((node, index) => node !== $("log").children[index])) {
    $("log").replaceChildren(...nodes);
    $("log").scrollTop = $("log").scrollHeight;
  }
  for (const view of shown) view.update();
}

// Shows a notice in a bar of its own, which no scrolling can hide. Without a text, hides the bar.
export function notify(text, choices = {}, code = "") {
  const buttons = Object.entries(choices).map(([label, choose]) => button(label, choose));
  const dismiss = button("Dismiss", () => (notify(), $("message").focus()));
  following(() => {
    $("notice").replaceChildren(...(text ? [element("p", [text]), ...buttons, dismiss] : []));
    $("notice").hidden = !text;
    $("notice").dataset.code = code ?? "";
  });
}
