// The open conversation: sending, editing and retrying its messages, its settings, and the list of the others.

import { $, button, element } from "./dom.js";
import { chatChunks } from "./server.js";
import { contextLength, model, watchServer } from "./status.js";
import * as store from "./store.js";
import { notify, showConversation, submitOnEnter } from "./transcript.js";

const SAVE_MS = 1000;
const TITLE_LENGTH = 80;
const CONTEXT_FULL = "The conversation has filled the model's context.";

let conversation = newConversation({});
let attached = [];
let running = null;

// `forgotten` counts the first messages, which are shown but no longer sent.
function newConversation(settings) {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { id, title: "", updated: 0, settings: { ...settings }, messages: [], forgotten: 0 };
}

function show() {
  showConversation(conversation, {
    edit: (question, content) => answer(before(question), { ...question, content }),
    retry: (reply) => answer(before(reply)),
  });
}

function before(message) {
  return conversation.messages.slice(0, conversation.messages.indexOf(message));
}

async function save(changed) {
  const [first] = changed.messages;
  Object.assign(changed, { title: first?.content.trim().slice(0, TITLE_LENGTH) || "Image", updated: Date.now() });
  if (changed === conversation) history.replaceState(null, "", first ? `#${changed.id}` : location.pathname);
  try {
    await (first && !changed.isDeleted ? store.save(changed) : store.remove(changed.id));
    await showList();
  } catch (error) {
    notify(`This browser could not save the chat: ${error.message}`);
  }
}

function request({ messages, forgotten, settings: { system, ...sampling } }) {
  const parts = ({ content, images }) => [
    ...images.map((url) => ({ type: "image_url", image_url: { url } })),
    { type: "text", text: content },
  ];
  const sent = messages
    .slice(forgotten)
    .filter((message) => message.role === "user" || message.content)
    .map((message) => ({ role: message.role, content: message.images?.length ? parts(message) : message.content }));
  return { model, ...sampling, messages: [...(system ? [{ role: "system", content: system }] : []), ...sent] };
}

// Streams a reply into `reply`, and returns whether it ended because the context is full.
async function receive(asked, reply, signal) {
  const [body, start] = [request(asked), performance.now()];
  let [finishReason, saved] = [null, start];
  for await (const chunk of chatChunks({ ...body, return_progress: true }, signal)) {
    const { delta, finish_reason } = chunk.choices[0];
    if (delta.content || delta.reasoning_content) reply.arrivals.push(Math.round(performance.now() - start));
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    Object.assign(reply, { model: chunk.model, timings: chunk.timings, progress: chunk.prompt_progress });
    finishReason = finish_reason;
    if (performance.now() - saved > SAVE_MS) {
      saved = performance.now();
      save(asked);
    }
  }
  if (finishReason !== "length") return false;
  const { cache_n, prompt_n, predicted_n } = reply.timings;
  const isFull = cache_n + prompt_n + predicted_n >= contextLength();
  reply.ending = isFull ? "The context is full" : "Cut at the token limit";
  return isFull;
}

// Replaces the conversation with `earlier`, a new `question` if there is one, and the model's reply.
async function answer(earlier, question, forgotten = conversation.forgotten) {
  if (running) return;
  const asked = conversation;
  const original = { messages: asked.messages, forgotten: asked.forgotten };
  const reply = { role: "assistant", content: "", reasoning: "", arrivals: [], isPending: true };
  asked.messages = [...earlier, ...(question ? [question] : []), reply];
  asked.forgotten = Math.min(forgotten, asked.messages.length - 2);
  const { signal } = setRunning(new AbortController());
  notify();
  show();
  save(asked);
  $("message").focus();
  let [error, isFull] = [null, false];
  try {
    isFull = await receive(asked, reply, signal);
  } catch (caught) {
    reply.ending = signal.aborted ? "Stopped" : "Interrupted";
    error = signal.aborted ? null : caught;
  }
  reply.isPending = false;
  if (running?.signal === signal) setRunning(null);
  // A request that was refused changes nothing, and its question goes back into the box.
  const isRefused = error && !reply.arrivals.length;
  if (isRefused) Object.assign(asked, original);
  save(asked);
  if (asked !== conversation) return;
  if (isRefused) show();
  if (isRefused && question) returnToBox(question);
  if (isFull || error?.code === "context_length_exceeded") offerWayOn(earlier, question, forgotten, error);
  else if (error) notify(error.message, {}, error.code);
}

function offerWayOn(earlier, question, forgotten, error) {
  const asked = [...earlier, ...(question ? [question] : [])];
  const starts = [...asked.keys()].filter((index) => asked[index].role === "user" && index > forgotten);
  if (!starts.length) {
    notify(error ? `That message is too long. ${error.message}` : CONTEXT_FULL, error ? {} : { "New chat": startNew });
    return;
  }
  const forget = () => {
    if (error && question?.content === $("message").value) clearBox();
    answer(earlier, question, starts[Math.floor(starts.length / 2)]);
  };
  notify(CONTEXT_FULL, { "Forget the oldest messages": forget, "New chat": startNew });
}

function setRunning(controller) {
  $("stop").hidden = !controller;
  $("send").ariaDisabled = String(Boolean(controller));
  document.body.classList.toggle("running", Boolean(controller));
  return (running = controller);
}

function attach(images) {
  attached = images;
  const preview = (src, index) => {
    const remove = () => (attach(attached.toSpliced(index, 1)), $("message").focus());
    return button(element("img", [], { src, alt: "" }), remove, { ariaLabel: "Remove the image", title: "Remove" });
  };
  $("attached").replaceChildren(...images.map(preview));
  $("attached").hidden = !images.length;
}

function attachFiles(files) {
  for (const file of files) {
    const reader = Object.assign(new FileReader(), { onload: () => attach([...attached, reader.result]) });
    if (file.type.startsWith("image/")) reader.readAsDataURL(file);
    else notify(`${file.name} is not an image.`);
  }
}

function clearBox() {
  $("message").value = "";
  attach([]);
}

function returnToBox({ content, images }) {
  $("message").value = [content, $("message").value].filter(Boolean).join("\n");
  attach([...images, ...attached]);
}

function open(next) {
  running?.abort();
  setRunning(null);
  conversation = next;
  // Its reply was under way when the page was closed.
  for (const message of next.messages) {
    if (message.isPending) Object.assign(message, { isPending: false, ending: "Interrupted" });
  }
  for (const field of $("settings").elements) field.value = next.settings[field.name] ?? "";
  notify();
  show();
  showList();
}

async function openFromAddress() {
  const saved = location.hash && (await store.load(location.hash.slice(1)).catch(() => null));
  if (saved || conversation.messages.length) open(saved || newConversation(conversation.settings));
  else showList();
}

function startNew() {
  history.pushState(null, "", location.pathname);
  open(newConversation(conversation.settings));
  showView("chat");
}

async function showList() {
  const item = ({ id, title }) => {
    const remove = async () => {
      if (!confirm(`Delete "${title}"?`)) return;
      if (id === conversation.id) {
        conversation.isDeleted = true; // A reply that is under way would save it again.
        startNew();
      }
      await store.remove(id);
      showList();
    };
    const link = element("a", [title], { href: `#${id}`, onclick: () => showView("chat") });
    link.ariaCurrent = id === conversation.id ? "page" : null;
    return element("li", [link, button("×", remove, { ariaLabel: `Delete ${title}` })]);
  };
  const chats = await store.list().catch(() => []);
  // Rebuilding it would take the keyboard's focus away.
  const state = JSON.stringify([chats, conversation.id]);
  if (state !== $("chat-list").state) Object.assign($("chat-list"), { state }).replaceChildren(...chats.map(item));
}

// On a narrow screen, only one of the chat, the list and the settings is shown.
function showView(name) {
  document.body.dataset.view = name;
  for (const other of ["chats", "panels"]) $(`show-${other}`).ariaExpanded = String(name === other);
  if (name === "chat") $("message").focus();
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const question = { role: "user", content: $("message").value, images: attached };
  if (running || !(question.content.trim() || attached.length)) return;
  clearBox();
  answer(conversation.messages, question);
};
$("message").onkeydown = submitOnEnter;
$("message").onpaste = (event) => attachFiles([...event.clipboardData.files].filter((file) => /^image/.test(file.type)));
$("attach").onclick = () => $("files").click();
$("files").onchange = () => (attachFiles($("files").files), ($("files").value = ""));
$("stop").onclick = () => (running?.abort(), $("message").focus());
$("new").onclick = startNew;
$("settings").onsubmit = (event) => event.preventDefault();
$("settings").oninput = () => {
  const filled = [...$("settings").elements].filter((field) => field.value);
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  conversation.settings = Object.fromEntries(filled.map((field) => [field.name, value(field)]));
  if (conversation.messages.length) save(conversation);
};
for (const name of ["chats", "panels"]) {
  $(`show-${name}`).onclick = () => showView(document.body.dataset.view === name ? "chat" : name);
}
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
window.onhashchange = openFromAddress;
store.otherTabs.onmessage = ({ data: id }) => (id === conversation.id && !running ? openFromAddress() : showList());

watchServer(() => running || openFromAddress());
openFromAddress();
