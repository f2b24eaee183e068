import { Attached, call, events } from "./api.js";
import { showCode } from "./code.js";
import { counted, el, number, onSubmit, say } from "./dom.js";

const PATH = "v1/ocr";
const TAGS = new Set("h1 h2 h3 h4 h5 h6 p br ul ol li em strong u sub sup code pre table thead tbody tr th td".split(" "));
const NUMBERS = { colspan: "colSpan", rowspan: "rowSpan", start: "start" };

// Only these tags are made again, with no attribute but numbers. Of any other, the text is left.
function inert(node) {
  if (node.nodeType === Node.TEXT_NODE) return [node.data];
  const children = [...node.childNodes].flatMap(inert);
  if (!TAGS.has(node.localName)) return children;
  const numbers = Object.entries(NUMBERS).filter(([name]) => node.hasAttribute(name));
  return [el(node.localName, Object.fromEntries(numbers.map(([name, property]) => [property, Number(node.getAttribute(name))])), ...children)];
}

async function rendered(block, page, signal) {
  if (block.image_id) return [el("img", { src: page.images.find(({ id }) => id === block.image_id).image_base64, alt: "A picture on the page" })];
  // LaTeX is shown as it is written.
  if (block.label === "formula") return [el("pre", {}, block.content)];
  const template = document.createElement("template");
  template.innerHTML = (await call("v1/console/markdown", { text: block.content }, signal)).html;
  return inert(template.content);
}

// Pointing at a box or at its text lights up both.
function pair(block, { width, height }, content) {
  const box = el("div", { className: `box ${block.label}`, title: block.label });
  const text = el("div", { className: `block ${["header", "footer"].includes(block.label) ? "note" : ""}` }, ...content);
  const sides = { left: block.top_left_x / width, top: block.top_left_y / height };
  Object.assign(sides, { right: 1 - block.bottom_right_x / width, bottom: 1 - block.bottom_right_y / height });
  for (const [side, share] of Object.entries(sides)) box.style[side] = `${100 * share}%`;
  for (const each of [box, text]) {
    each.onpointerenter = each.onpointerleave = ({ type }) => [box, text].forEach((node) => node.classList.toggle("lit", type === "pointerenter"));
  }
  return { box, text };
}

async function shown(page, signal) {
  const remark = page.status === "ok" ? "" : `: ${page.error ?? page.status.replace("_", " ")}`;
  const title = el("h2", { className: page.error ? "failed" : "" }, `Page ${page.index}${remark}`);
  if (!page.page_image_base64) return title;
  const pairs = await Promise.all(page.blocks.map(async (block) => pair(block, page.dimensions, await rendered(block, page, signal))));
  const sheet = el("div", { className: "sheet" }, el("img", { src: page.page_image_base64, alt: `Page ${page.index}` }), ...pairs.map(({ box }) => box));
  return el("article", { className: "page" }, title, sheet, el("div", { className: "blocks" }, ...pairs.map(({ text }) => text)));
}

export function startParse(panel) {
  const [pages, save] = [".pages", ".save"].map((name) => panel.querySelector(name));
  onSubmit(panel, async (fields, signal) => {
    const file = await Attached.read(fields.files.files[0]);
    const [password, wanted] = [fields.password.value || undefined, fields.pages.value.trim().replace(/^all$/i, "")];
    const body = { model: fields.model.value, document: { document_url: file }, pages: wanted || undefined, max_tokens: number(fields.tokens) };
    showCode(panel, PATH, { ...body, password: password && "PASSWORD" }, 'for page in reply["pages"]:\n    print(page["markdown"])');
    const [texts, faulty] = [[], []];
    for await (const reply of events(PATH, { ...body, password, include_image_base64: true, include_page_image: true }, signal)) {
      if (!texts.length) pages.replaceChildren();
      for (const page of reply.pages) {
        pages.append(await shown(page, signal));
        texts.push(page.status === "failed" ? `<!-- page ${page.index} failed -->` : page.markdown);
        if (!["ok", "blank"].includes(page.status)) faulty.push(page.index);
      }
      URL.revokeObjectURL(save.href);
      const markdown = new Blob([texts.join("\n\n"), "\n"], { type: "text/markdown" });
      Object.assign(save, { hidden: false, href: URL.createObjectURL(markdown), download: `${file.name}.md` });
      say(panel, `${texts.length} of ${counted(reply.usage_info.pages_total, "page")}.`);
    }
    return `${counted(texts.length, "page")}${faulty.length ? ` (not read in full: ${faulty.join(", ")})` : ""}`;
  });
}
