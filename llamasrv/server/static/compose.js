// The box in which a message is written, with its images.

import { $, button, element } from "./dom.js";
import { notify, submitOnEnter } from "./transcript.js";

let attached = [];
let onChange = () => {};

export const written = () => ({ content: $("message").value, images: attached });
export const isBlank = ({ content, images }) => !content.trim() && !images.length;

export function write({ content, images } = { content: "", images: [] }) {
  $("message").value = content;
  attach(images);
}

function attach(images) {
  attached = images;
  const preview = (src, index) => {
    const remove = () => (attach(attached.toSpliced(index, 1)), onChange(), $("message").focus());
    return button(element("img", [], { src, alt: "" }), remove, { ariaLabel: "Remove the image", title: "Remove" });
  };
  $("attached").replaceChildren(...images.map(preview));
  $("attached").hidden = !images.length;
}

function attachFiles(files) {
  for (const file of files) {
    const reader = Object.assign(new FileReader(), { onload: () => (attach([...attached, reader.result]), onChange()) });
    if (file.type.startsWith("image/")) reader.readAsDataURL(file);
    else notify(`${file.name} is not an image.`);
  }
}

// `changed` is called whenever the user changes the text or the images.
export function watchBox(changed) {
  $("message").oninput = onChange = changed;
  $("message").onkeydown = submitOnEnter;
  $("message").onpaste = (event) => attachFiles([...event.clipboardData.files].filter((file) => /^image/.test(file.type)));
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => (attachFiles($("files").files), ($("files").value = ""));
}
