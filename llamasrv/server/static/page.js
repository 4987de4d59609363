// The conversation and the controls. URLs are relative, so the page also works under a proxy's prefix.

import { element, markdown } from "./markdown.js";
import { readMetrics, serverStats, snippet, timingFigure } from "./panels.js";

const $ = (id) => document.getElementById(id);
const POLL_MS = 1000;
const PAINT_MS = 50;

let key = sessionStorage.getItem("llamasrv-key") ?? "";
let cards = [];
let model = "";
let messages = [];
let running = null;
let metrics;

async function call(path, options = {}) {
  const used = key;
  // Send the key's UTF-8 bytes, which is what the server compares.
  const bytes = String.fromCharCode(...new TextEncoder().encode(used));
  const headers = { "Content-Type": "application/json", ...(used && { Authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401 && used === key) askForKey();
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

function askForKey() {
  if (key) $("key-note").textContent = "The server refused that key.";
  $("unlock").hidden = false;
  $("key").select();
  $("key").focus();
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}

function paint(node, reply) {
  const log = $("log");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  node.replaceChildren(
    element("div", [reply.reasoning.trim()], { className: "reasoning", hidden: !reply.reasoning }),
    markdown(reply.content),
    element("p", [reply.error], { className: "error", role: "alert", hidden: !reply.error }),
    timingFigure(reply),
  );
  if (follows) log.scrollTop = log.scrollHeight;
}

async function receive(history, reply, signal, changed) {
  const body = JSON.stringify({ model, messages: history, stream: true });
  for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw new Error(event.error.message);
    const { delta, finish_reason } = event.choices[0];
    if (delta.content || delta.reasoning_content) reply.arrivals.push(performance.now());
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    reply.timings = event.timings;
    if (finish_reason === "length") reply.ending = "The context is full";
    changed();
  }
}

async function send(text) {
  const conversation = messages;
  const question = { role: "user", content: text };
  const reply = { content: "", reasoning: "", error: "", arrivals: [], sent: performance.now() };
  const node = element("article", [], { className: "assistant", ariaBusy: "true" });
  $("log").append(element("article", [text], { className: "user" }), node);
  $("log").scrollTop = $("log").scrollHeight;
  running = new AbortController();
  $("send").textContent = "Stop";
  let due = null;
  const repaint = () => {
    clearTimeout(due);
    due = null;
    paint(node, reply);
  };
  repaint();
  try {
    await receive([...conversation, question], reply, running.signal, () => (due ??= setTimeout(repaint, PAINT_MS)));
  } catch (error) {
    if (running.signal.aborted) reply.ending = "Stopped";
    else reply.error = error.message;
  }
  // A question that got no answer stays out of the history, and goes back in the box if it failed.
  if (reply.content) conversation.push(question, { role: "assistant", content: reply.content });
  else if (reply.error) $("message").value ||= text;
  repaint();
  node.ariaBusy = "false";
  running = null;
  $("send").textContent = "Send";
}

async function listModels() {
  cards = (await (await call("v1/models")).json()).data;
  $("models").replaceChildren(...cards.map(({ id }) => new Option(id, id)));
  $("models").hidden = cards.length === 1;
  $("model").hidden = cards.length > 1;
  choose(cards[0].id);
}

function choose(id) {
  model = $("model").textContent = id;
  metrics = undefined;
  showSnippet();
}

async function refresh() {
  let state = "live";
  try {
    if (!model) await listModels();
    const text = await (await call("metrics")).text();
    // A LoRA adapter's metrics are those of its base model.
    const now = readMetrics(text, cards.find((card) => card.id === model).parent ?? model);
    $("figures").replaceChildren(...serverStats(now, metrics));
    metrics = now;
  } catch {
    state = $("unlock").hidden ? "unreachable" : "needs a key";
  }
  $("state").textContent = state;
  $("state").classList.toggle("live", state === "live");
}

async function poll() {
  if (!document.hidden && $("unlock").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

function showSnippet() {
  $("snippet").textContent = snippet($("language").value, model, Boolean(key));
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("message").value;
  if (running) {
    running.abort();
  } else if (text.trim()) {
    $("message").value = "";
    send(text);
  }
});

$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("compose").requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  sessionStorage.setItem("llamasrv-key", key);
  $("unlock").hidden = true;
  $("message").focus();
  showSnippet();
  refresh();
});

$("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren($("empty"));
  $("toggle").ariaExpanded = "false";
  $("message").focus();
});

$("toggle").addEventListener("click", () => {
  $("toggle").ariaExpanded = String($("toggle").ariaExpanded !== "true");
});

$("models").addEventListener("change", () => {
  choose($("models").value);
  refresh();
});

$("language").addEventListener("change", showSnippet);

$("copy").addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText($("snippet").textContent);
    $("copy").textContent = "Copied";
  } catch {
    // Over plain HTTP, only a page from localhost has a clipboard.
    getSelection().selectAllChildren($("snippet"));
    $("copy").textContent = "Selected";
  }
  setTimeout(() => ($("copy").textContent = "Copy"), 1500);
});

showSnippet();
poll();
