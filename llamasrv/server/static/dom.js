// Builds elements. Strings among their children are always text.

export const $ = (id) => document.getElementById(id);

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", [label], { type: "button", onclick, ...properties });
}

// Makes the children of `node` like those of `wanted`. Those that stay keep their focus, selection and handlers.
export function patch(node, wanted) {
  const children = [...wanted.childNodes];
  for (const extra of [...node.childNodes].slice(children.length)) extra.remove();
  children.forEach((child, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (old.nodeName !== "BUTTON") patch(old, child);
  });
}

// A button that copies what `text()` returns.
export function copyButton(label, text, properties = {}) {
  const copy = () => {
    // Not `navigator.clipboard`, which a page from another machine lacks over plain HTTP.
    const field = element("textarea", [text()], { className: "off-screen", readOnly: true });
    document.body.append(field);
    field.select();
    node.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    field.remove();
    node.focus();
    setTimeout(() => (node.textContent = "Copy"), 1500);
  };
  const node = button("Copy", copy, { ariaLabel: label, ariaLive: "polite", ...properties });
  return node;
}
