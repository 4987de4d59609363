// Shows a conversation's messages, with the buttons that copy, edit and retry them.

import { $, button, copyButton, element } from "./dom.js";
import { timingFigure } from "./panels.js";
import { renderMarkdown } from "./server.js";

// A reply that streams is rendered again after a pause of at least this, and of this many times what rendering took.
const MIN_PAUSE_MS = 120;
const PAUSE_FACTOR = 8;
const FOLLOW_PIXELS = 80;

const empty = $("empty");
const views = new WeakMap();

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
  const editButton = button("Edit", () => {
    node.replaceChildren(form);
    field.value = message.content;
    field.focus();
  });
  const actions = element("div", [editButton], { className: "actions" });
  const field = element("textarea", [], { ariaLabel: "Edit the message", required: !images.length });
  const cancel = () => (node.replaceChildren(bubble, actions), editButton.focus());
  const form = element("form", [field, button("Cancel", cancel), element("button", ["Send again"])]);
  form.onsubmit = (event) => (event.preventDefault(), edit(message, field.value));
  field.onkeydown = (event) => (event.key === "Escape" ? cancel() : submitOnEnter(event));
  const node = element("article", [bubble, actions], { className: "question" });
  return { node, update: () => {} };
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
  const buttons = [copyButton("Copy the reply", () => reply.content), button("Retry", () => retry(reply))];
  const node = element("article", [reasoning, text, figure, element("div", buttons, { className: "actions" })]);
  node.className = "assistant";
  let [shown, isRendering] = ["", false];

  function showText(content, html) {
    text.classList.toggle("plain", html === null);
    // The server has sanitized it, and the page's security policy would run no script in it either.
    text[html === null ? "textContent" : "innerHTML"] = html ?? content;
    for (const block of text.querySelectorAll("pre")) {
      const copy = copyButton("Copy the code", () => block.textContent.replace(/\n$/, ""));
      const frame = element("div", [copy], { className: "code" });
      block.replaceWith(frame);
      frame.append(block);
    }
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
  return { node, update };
}

export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

// `actions` has the functions `edit(question, text)` and `retry(reply)`.
export function showConversation({ messages, forgotten }, actions) {
  const shown = messages.map((message, index) => {
    if (!views.has(message)) views.set(message, (message.role === "user" ? questionView : replyView)(message, actions));
    views.get(message).node.classList.toggle("forgotten", index < forgotten);
    return views.get(message);
  });
  const nodes = shown.map((view) => view.node);
  const note = element("p", ["The model no longer sees the messages above."], { className: "hint" });
  if (forgotten) nodes.splice(forgotten, 0, note);
  $("log").replaceChildren(empty, ...nodes);
  $("log").scrollTop = $("log").scrollHeight;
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
