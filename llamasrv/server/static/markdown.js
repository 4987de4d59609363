// Renders a model's Markdown as DOM nodes. Text only ever becomes text nodes, so HTML in it stays text.

const DEEPEST = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// Spans are bounded, so that a line of unclosed delimiters takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]()#|~<>!.-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,2000}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,2000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,2000}?)(?<!\s)\k<mark>(?![\w*])/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<href>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function span({ escaped, code, strong, del, em, label, href }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  // An image becomes a link too: loading one would tell its host what the model put in the address.
  if (href) return element("a", [label], { href, target: "_blank", rel: "noopener noreferrer" });
  return element(strong ? "strong" : del ? "del" : "em", inline(strong ?? del ?? em, depth + 1));
}

function inline(text, depth = 0) {
  const nodes = [];
  let position = 0;
  for (const match of depth < DEEPEST ? text.matchAll(SPAN) : []) {
    nodes.push(text.slice(position, match.index), span(match.groups, depth));
    position = match.index + match[0].length;
  }
  return [...nodes, text.slice(position)];
}

class Lines {
  constructor(lines) {
    this.lines = lines;
    this.at = 0;
  }

  peek(ahead = 0) {
    return this.lines[this.at + ahead];
  }

  next() {
    return this.lines[this.at++];
  }

  takeWhile(belongs) {
    const start = this.at;
    while (this.at < this.lines.length && belongs(this.peek())) this.at++;
    return this.lines.slice(start, this.at);
  }

  atTable() {
    return this.peek().includes("|") && DIVIDER.test(this.peek(1) ?? "");
  }
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

// A fence that is still open runs to the end, as it does while a reply streams.
function fenced(lines) {
  const [, indent, fence] = lines.next().match(FENCE);
  const code = lines.takeWhile((line) => !line.trimStart().startsWith(fence));
  lines.next();
  const text = code.map((line) => dedent(line, indent.length)).join("\n");
  return element("pre", [element("code", [text])], { tabIndex: 0 });
}

function list(lines, depth) {
  const [, indent, start] = lines.peek().match(ITEM);
  const items = [];
  for (let item; (item = lines.peek()?.match(ITEM)) && !item[2] === !start; ) {
    const width = item[0].length;
    const first = lines.next().slice(width);
    const rest = lines.takeWhile((line) => !line.trim() || indentOf(line) > indent.length + 1);
    items.push(element("li", blocks([first, ...rest.map((line) => dedent(line, width))], depth + 1)));
  }
  return start ? element("ol", items, { start: Number(start) }) : element("ul", items);
}

function table(lines) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", cells.map((cell) => element(tag, inline(cell.trim()))));
  };
  const head = row(lines.next(), "th");
  lines.next();
  return element("table", [head, ...lines.takeWhile((line) => line.includes("|")).map((line) => row(line, "td"))]);
}

function block(lines, depth) {
  const line = lines.peek();
  const heading = line.match(HEADING);
  if (FENCE.test(line)) return fenced(lines);
  if (heading || RULE.test(line)) {
    lines.next();
    // The page itself uses h1 and h2.
    return heading ? element(`h${Math.min(6, heading[1].length + 2)}`, inline(heading[2])) : element("hr");
  }
  if (depth < DEEPEST && QUOTE.test(line)) {
    const quoted = lines.takeWhile((next) => QUOTE.test(next));
    return element("blockquote", blocks(quoted.map((next) => next.replace(QUOTE, "")), depth + 1));
  }
  if (depth < DEEPEST && ITEM.test(line)) return list(lines, depth);
  if (lines.atTable()) return table(lines);
  const goesOn = (next) => next.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(next));
  return element("p", inline([lines.next(), ...lines.takeWhile((next) => goesOn(next) && !lines.atTable())].join("\n")));
}

function blocks(source, depth) {
  const lines = new Lines(source);
  const nodes = [];
  while (lines.peek() !== undefined) {
    if (lines.peek().trim()) nodes.push(block(lines, depth));
    else lines.next();
  }
  return nodes;
}

export function markdown(text) {
  return element("div", blocks(text.split(/\r?\n/), 0), { className: "text" });
}
