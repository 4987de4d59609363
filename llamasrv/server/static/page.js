// The open chat: sending, editing and retrying its messages, its settings, and the list of the others.

import { ABANDONED_MS, Chat, newId, titleOf } from "./chat.js";
import { isBlank, watchBox, write, written } from "./compose.js";
import { $, button, element } from "./dom.js";
import { chatChunks, countTokens } from "./server.js";
import { contextLength, model, wantModel, watchServer } from "./status.js";
import * as store from "./store.js";
import { notify, showConversation } from "./transcript.js";

const SAVE_MS = 1000;
const CONTEXT_FULL = "The conversation has filled the model's context.";
const OLD_TAB = "Chats cannot be opened or saved until you reload or close this page in its other tabs.";

// The chats in which this tab is writing a reply, by id. They go on while another is open.
const answering = new Map();
let chat = new Chat(newId(), {});
let recheck;

const actions = {
  edit: (question, content) => answer(before(question), { ...question, content }),
  retry: (reply) => answer(before(reply)),
  versions: (message) => chat.versions(message),
  choose: (message) => (saving(chat.choose(message)), clearNotice(), show()),
};

const before = (message) => chat.path.slice(0, chat.path.indexOf(message));
// A reply's `forgotten` counts the first messages, which are shown but were not sent.
const forgottenIn = (messages) => messages.findLast((message) => message.role === "assistant")?.forgotten ?? 0;

function show() {
  const { path, running } = chat;
  showConversation(path, forgottenIn(path), actions);
  $("stop").hidden = !running;
  $("send").ariaDisabled = String(Boolean(running));
  document.body.classList.toggle("running", Boolean(running));
  clearTimeout(recheck);
  if (!running && path.some((message) => message.isPending)) recheck = setTimeout(reload, ABANDONED_MS);
}

// Any notice but that of an outage is about what the user has just changed.
function clearNotice() {
  if ($("notice").dataset.code !== "unreachable") notify();
}

async function saving(...writes) {
  try {
    await Promise.all(writes);
    if ($("notice").dataset.code === "unsaved") notify();
    await showList();
  } catch (error) {
    notify(`This browser could not save the chat: ${error.message}`, {}, "unsaved");
  }
}

function saveBox() {
  const draft = written();
  history.replaceState(null, "", `#${chat.id}`);
  saving(chat.messages.length || chat.create(titleOf(draft)), store.saveDraft(chat.id, isBlank(draft) ? null : draft));
}

function request({ settings: { system, ...sampling }, model }, messages) {
  const parts = ({ content, images }) => [
    ...images.map((url) => ({ type: "image_url", image_url: { url } })),
    { type: "text", text: content },
  ];
  const sent = messages
    .filter((message) => message.role === "user" || message.content)
    .map((message) => ({ role: message.role, content: message.images?.length ? parts(message) : message.content }));
  return { model, ...sampling, messages: [...(system ? [{ role: "system", content: system }] : []), ...sent] };
}

// Streams a reply into `reply`, and returns whether it ended because the context is full.
async function receive(body, reply, signal) {
  const start = performance.now();
  let finishReason = null;
  for await (const chunk of chatChunks({ ...body, return_progress: true }, signal)) {
    const { delta, finish_reason } = chunk.choices[0];
    if (delta.content || delta.reasoning_content) reply.arrivals.push(Math.round(performance.now() - start));
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    Object.assign(reply, { model: chunk.model, timings: chunk.timings, progress: chunk.prompt_progress });
    finishReason = finish_reason;
  }
  if (finishReason !== "length") return false;
  const { cache_n, prompt_n, predicted_n } = reply.timings;
  const isFull = cache_n + prompt_n + predicted_n >= contextLength(reply.model);
  reply.ending = isFull ? "The context is full" : "Cut at the token limit";
  return isFull;
}

// Starts a branch after `earlier`, with a new `question` if there is one, and the model's reply. Returns whether it could.
function answer(earlier, question, forgotten = forgottenIn(chat.path)) {
  if (chat.running) return false;
  const asked = [...earlier, ...(question ? [{ ...question, id: newId(), parent: earlier.at(-1)?.id ?? "" }] : [])];
  const reply = { role: "assistant", id: newId(), parent: asked.at(-1).id, content: "", reasoning: "", arrivals: [] };
  Object.assign(reply, { forgotten: Math.min(forgotten, asked.length - 1), isPending: true, saved: Date.now() });
  const [added, chosen] = [[...asked.slice(earlier.length), reply], { ...chat.chosen }];
  Object.assign(chat, { model: model || chat.model, running: { reply, controller: new AbortController() } });
  history.replaceState(null, "", `#${chat.id}`);
  saving(chat.add(added));
  notify();
  show();
  $("message").focus();
  generate(chat, asked.slice(reply.forgotten)).then(({ owner, error, isFull }) => {
    if (owner !== chat) return;
    // A request that was refused changes nothing, and its question goes back into the box.
    if (error?.isRefusal) saving(chat.withdraw(added, chosen));
    if (error?.isRefusal && question) returnToBox(question);
    show();
    if (isFull || error?.code === "context_length_exceeded") offerWayOn(earlier, question, forgotten, error);
    else if (error) notify(error.message, {}, error.code);
  });
  return true;
}

async function generate(owner, messages) {
  const { reply, controller } = owner.running;
  const timer = setInterval(() => saving(owner.saveReply(reply)), SAVE_MS);
  const outcome = { owner };
  answering.set(owner.id, owner);
  try {
    outcome.isFull = await receive(request(owner, messages), reply, controller.signal);
  } catch (error) {
    outcome.error = controller.signal.aborted ? null : error;
    reply.ending = controller.signal.aborted ? "Stopped" : error.isRefusal ? error.message : "Interrupted";
  }
  clearInterval(timer);
  reply.isPending = false;
  saving(owner.saveReply(reply));
  owner.running = null;
  answering.delete(owner.id);
  return outcome;
}

async function offerWayOn(earlier, question, forgotten, error) {
  const [owner, asked] = [chat, [...earlier, ...(question ? [question] : [])]];
  const starts = [...asked.keys()].filter((index) => asked[index].role === "user" && index > forgotten);
  const isTooLong = error && (!starts.length || (await countTokens(model, asked.at(-1).content)) >= contextLength(model));
  const forget = () => {
    if (error && question?.content === written().content) (write(), saveBox());
    answer(earlier, question, starts[Math.floor(starts.length / 2)]);
  };
  if (owner !== chat || chat.running) return;
  if (isTooLong) notify(`That message is too long. ${error.message}`);
  else notify(CONTEXT_FULL, { ...(starts.length && { "Forget the oldest messages": forget }), "New chat": () => startNew() });
}

function returnToBox({ content, images }) {
  const later = written();
  write({ content: [content, later.content].filter(Boolean).join("\n"), images: [...images, ...later.images] });
  saveBox();
}

function open(next, draft) {
  if (next !== chat && !chat.messages.length && isBlank(written())) saving(chat.discardIfEmpty());
  chat = next;
  write(draft);
  clearNotice();
  showSettings();
  show();
  showList();
}

function showSettings() {
  for (const field of $("settings").elements) {
    if (field !== document.activeElement || !document.hasFocus()) field.value = chat.settings[field.name] ?? "";
  }
  wantModel(chat.model);
}

async function openFromAddress() {
  const id = location.hash.slice(1);
  const next = id === chat.id ? chat : (answering.get(id) ?? new Chat(id, {}));
  const [isStored, draft] = await Promise.all([next.load(), store.loadDraft(id)]).catch(() => []);
  if (id !== location.hash.slice(1)) return;
  if (isStored) open(next, draft);
  else if (chat.messages.length) open(new Chat(newId(), chat.settings));
  else showList();
}

// Shows what another tab has done to the open chat.
async function reload() {
  const shown = chat;
  const isStored = await shown.load();
  if (shown !== chat) return;
  if (isStored) (showSettings(), show());
  else if (chat.messages.length) startNew(written());
}

function startNew(draft) {
  history.pushState(null, "", location.pathname);
  open(new Chat(newId(), chat.settings), draft);
  showView("chat");
}

async function showList() {
  const item = ({ id, title }) => {
    const remove = () => {
      if (!confirm(`Delete "${title}"?`)) return;
      const doomed = id === chat.id ? chat : (answering.get(id) ?? new Chat(id));
      if (doomed === chat) startNew();
      saving(doomed.remove());
    };
    const link = element("a", [title], { href: `#${id}`, onclick: () => showView("chat") });
    link.ariaCurrent = id === chat.id ? "page" : null;
    return element("li", [link, button("×", remove, { ariaLabel: `Delete ${title}` })]);
  };
  const chats = await store.list().catch(() => []);
  // Rebuilding it would take the keyboard's focus away.
  const state = JSON.stringify([chats, chat.id]);
  if (state !== $("chat-list").state) Object.assign($("chat-list"), { state }).replaceChildren(...chats.map(item));
}

// On a narrow screen, only one of the chat, the list and the settings is shown.
function showView(name) {
  document.body.dataset.view = name;
  for (const other of ["chats", "panels"]) $(`show-${other}`).ariaExpanded = String(name === other);
  if (name === "chat") $("message").focus();
}

function saveSettings() {
  clearNotice();
  if (chat.messages.length) saving(chat.saveFields());
  else saveBox();
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  if (!isBlank(written()) && answer(chat.path, { role: "user", ...written() })) (write(), saveBox());
};
$("stop").onclick = () => (chat.running?.controller.abort(), $("message").focus());
$("new").onclick = () => startNew();
$("settings").onsubmit = (event) => event.preventDefault();
$("settings").oninput = () => {
  const filled = [...$("settings").elements].filter((field) => field.value);
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  chat.settings = Object.fromEntries(filled.map((field) => [field.name, value(field)]));
  saveSettings();
};
for (const name of ["chats", "panels"]) {
  $(`show-${name}`).onclick = () => showView(document.body.dataset.view === name ? "chat" : name);
}
document.onkeydown = (event) => {
  if (event.key === "Escape") chat.running?.controller.abort();
};
window.onhashchange = openFromAddress;
store.otherTabs.addEventListener("blocked", () => notify(OLD_TAB, {}, "unsaved"));
store.otherTabs.onmessage = ({ data: id }) => (id === chat.id && reload(), showList());

watchBox(() => (clearNotice(), saveBox()));
watchServer(
  () => (notify(), show()),
  () => ((chat.model = model), saveSettings()),
);
openFromAddress();
