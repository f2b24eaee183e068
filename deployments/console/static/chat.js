import { Attached, events } from "./api.js";
import { showCode } from "./code.js";
import { counted, el, number, onSubmit, say, setFiles } from "./dom.js";

const PATH = "v1/chat/completions";

function part(file, detail) {
  if (file.type.startsWith("video/")) return { type: "video_url", video_url: { url: file, detail } };
  if (file.type.startsWith("audio/")) return { type: "input_audio", input_audio: { data: file } };
  if (file.type === "application/pdf") return { type: "file", file: { file_data: file } };
  return { type: "image_url", image_url: { url: file, detail } };
}

// A browser cannot show every format that the server reads. Of those, the name is left.
function shown(file) {
  const tag = { video: "video", audio: "audio", image: "img" }[file.type.split("/")[0]];
  const media = tag && el(tag, { src: file.url, controls: true, alt: "", onerror: () => media.remove() });
  return el("figure", {}, media, el("figcaption", {}, file.name));
}

export function startChat(panel) {
  const talk = panel.querySelector(".talk");
  let messages = [];
  panel.querySelector(".clear").onclick = () => {
    panel.querySelector(".stop").click();
    messages = [];
    talk.replaceChildren();
    setFiles(panel.querySelector("[name=files]"), []);
    say(panel, "");
  };

  onSubmit(panel, async (fields, signal) => {
    const [text, chosen, history] = [fields.text.value, [...fields.files.files], messages];
    if (!text.trim() && !chosen.length) throw new Error("Write a message, or attach a file.");
    const files = await Promise.all(chosen.map(Attached.read));
    const content = [...files.map((file) => part(file, fields.detail.value)), ...(text ? [{ type: "text", text }] : [])];
    const body = { model: fields.model.value, messages: [...history, { role: "user", content }], max_tokens: number(fields.tokens) };
    showCode(panel, PATH, body, 'print(reply["choices"][0]["message"]["content"])');

    const [thought, answer] = [el("div", { className: "thought" }), el("div", { className: "answer" })];
    const turns = [el("div", { className: "turn user" }, ...files.map(shown), text), el("div", { className: "turn" }, thought, answer)];
    let [usage, cut] = [null, false];
    try {
      for await (const chunk of events(PATH, { ...body, stream_options: { include_usage: true } }, signal)) {
        // Until the server has taken the message, it stays in the form, so a refusal loses nothing.
        if (!turns[0].isConnected && history === messages) {
          talk.append(...turns);
          if (fields.text.value === text) fields.text.value = "";
          setFiles(fields.files, [...fields.files.files].filter((file) => !chosen.includes(file)));
          say(panel, "Writing.");
        }
        const [choice] = chunk.choices;
        // A reader who has scrolled up is left there.
        const following = fields.text.getBoundingClientRect().top < innerHeight || !answer.textContent;
        thought.append(choice?.delta.reasoning_content ?? "");
        answer.append(choice?.delta.content ?? "");
        cut ||= choice?.finish_reason === "length";
        usage = chunk.usage ?? usage;
        if (following) fields.text.form.scrollIntoView({ block: "nearest" });
      }
    } finally {
      if (turns[0].isConnected) history.push(body.messages.at(-1), { role: "assistant", content: answer.textContent });
    }
    return `${counted(usage.completion_tokens, "token")}${cut ? ", which is the limit," : ""}`;
  });
}
