// What the page shows beside a model's text: a response's timings, the server's metrics, and a code snippet.

import { element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const MAX_BARS = 240;

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const duration = (ms) => (!Number.isFinite(ms) ? "–" : ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);
const share = (part) => (Number.isFinite(part) ? `${number(part * 100)}%` : "–");

function plot(gaps) {
  // `gaps` are the times between tokens. When several share a bar, it shows the longest, so that no stall is hidden.
  const group = Math.ceil(gaps.length / MAX_BARS);
  const bars = [];
  for (let start = 0; start < gaps.length; start += group) bars.push(Math.max(...gaps.slice(start, start + group)));
  const longest = Math.max(...bars, 1);
  const label = `Time between tokens as they arrived; the longest is ${duration(longest)}`;
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  path.setAttribute("d", bars.map((gap, x) => `M${x} 1v-${Math.max(gap / longest, 0.03).toFixed(3)}h.75V1z`).join(""));
  svg.setAttribute("viewBox", `0 0 ${Math.max(bars.length, 60)} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", label);
  svg.append(path);
  return [label, svg];
}

// `arrivals` are the times at which the tokens came, in milliseconds since the request.
export function timingFigure({ model, arrivals, timings, ending }) {
  const gaps = arrivals.slice(1).map((time, index) => time - arrivals[index]);
  const facts = [
    ending,
    model,
    arrivals.length && `first token after ${duration(arrivals[0])}`,
    timings && `${timings.predicted_n} tokens at ${number(timings.predicted_per_second)}/s`,
    timings && `${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens cached`,
    timings?.draft_n && `${timings.draft_n_accepted} of ${timings.draft_n} drafted tokens kept`,
  ].filter(Boolean);
  const caption = element("figcaption", [facts.join(" · ")]);
  return element("figure", [...(gaps.length ? plot(gaps) : []), caption], { hidden: !facts.length });
}

// Parses /metrics for one model. A single-model server has no `model` label. The series of replicas are added up.
export function readMetrics(text, model) {
  const line = /^llamasrv_(\w+)(?:\{(?:model=("(?:[^"\\]|\\.)*"),?)?(?:replica="\w+")?\})? (\S+)$/gm;
  const values = {};
  for (const [, name, label, value] of text.matchAll(line)) {
    if (!label || JSON.parse(label) === model) (values[name] ??= []).push(Number(value));
  }
  const total = (name, all) => all.reduce((a, b) => a + b) / (name === "python_share" ? all.length : 1);
  const samples = Object.entries(values).map(([name, all]) => [name, total(name, all)]);
  return { ...Object.fromEntries(samples), time: performance.now() };
}

export function serverStats(now, before = now) {
  const mean = (name) => duration((1000 * now[`${name}_seconds_sum`]) / now[`${name}_seconds_count`]);
  if (!("slots" in now)) {
    const calls = [figure("Calls", number(now.request_seconds_count)), figure("Mean", mean("request"))];
    return now.model_loaded ? calls : [figure("Model", "not loaded"), ...calls];
  }
  const rate = (1000 * (now.generated_tokens_total - before.generated_tokens_total)) / (now.time - before.time);
  return [
    figure("Tokens a second, now", number(Math.max(rate || 0, 0))),
    figure("Running / queued", `${now.running} / ${now.queued}`),
    figure("First token, mean", mean("time_to_first_token")),
    figure("Between tokens, mean", mean("time_between_tokens")),
    figure("KV cache in use", share(now.kv_cells_used / now.kv_cells)),
    figure("Prompt cache hits", share(now.cached_tokens_total / now.prompt_tokens_total)),
    figure("Drafts accepted", share(now.draft_accepted_tokens_total / now.draft_tokens_total)),
    figure("Python's share of a step", share(now.steps_total ? now.python_share : NaN)),
  ];
}

function figure(name, value) {
  return element("div", [element("dt", [name]), element("dd", [value])]);
}

// Returns code that calls the server. It reads the key from a variable, so that it is safe to paste anywhere.
export function snippet(language, model, needsKey) {
  const base = new URL("v1", document.baseURI).href;
  const messages = [{ role: "user", content: "Hello" }];
  if (language === "curl") {
    const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    return [
      `curl ${quoted(`${base}/chat/completions`)}`,
      ...(needsKey ? ['-H "Authorization: Bearer $LLAMASRV_API_KEY"'] : []),
      "-H 'Content-Type: application/json'",
      `-d ${quoted(JSON.stringify({ model, messages }, null, 2))}`,
    ].join(" \\\n  ");
  }
  return `${needsKey ? "import os\n" : ""}from openai import OpenAI

client = OpenAI(
    base_url=${JSON.stringify(base)},
    api_key=${needsKey ? 'os.environ["LLAMASRV_API_KEY"]' : '"none"'},
)
reply = client.chat.completions.create(
    model=${JSON.stringify(model)},
    messages=[
        {"role": "user", "content": "Hello"},
    ],
)
print(reply.choices[0].message.content)`;
}
