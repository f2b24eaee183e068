// What the panels share. Strings only ever become text nodes.

export function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export function say(panel, text, failed = false) {
  const status = panel.querySelector(".status");
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

export function setFiles(input, files) {
  const transfer = new DataTransfer();
  for (const file of input.multiple ? files : files.slice(-1)) transfer.items.add(file);
  input.files = transfer.files;
}

// Runs `action(fields, signal)` when the panel's form is sent, one at a time. It returns a closing remark.
export function onSubmit(panel, action) {
  const form = panel.querySelector("form");
  const [go, stop] = [".go", ".stop"].map((name) => form.querySelector(name));
  let running = null;
  const show = () => {
    if (document.activeElement === stop) go.focus();
    go.ariaDisabled = Boolean(running);
    stop.hidden = !running;
  };
  stop.onclick = () => running?.abort();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    show();
    say(panel, "Working. A model that is asleep must load first.");
    const start = performance.now();
    try {
      const remark = await action(form.elements, running.signal);
      say(panel, `${remark} in ${((performance.now() - start) / 1000).toFixed(1)} s.`);
    } catch (error) {
      say(panel, running.signal.aborted ? "Stopped." : error.message, !running.signal.aborted);
    }
    // After an error here, the server must not go on either.
    running.abort();
    running = null;
    show();
  };
  form.elements.text?.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  takeFiles(panel, form.elements.files);
}

function takeFiles(panel, usual) {
  const add = (event, { files }) => {
    const input = event.target.type === "file" ? event.target : usual;
    panel.classList.remove("dropping");
    if (!files.length) return;
    event.preventDefault();
    setFiles(input, [...input.files, ...files]);
    say(panel, `Attached: ${[...input.files].map((file) => file.name).join(", ")}`);
  };
  // The whole window takes them, or a near miss would open the file in place of the console.
  const whileShown = (name, handle) => addEventListener(name, (event) => panel.hidden || handle(event));
  whileShown("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    panel.classList.add("dropping");
  });
  whileShown("dragleave", () => panel.classList.remove("dropping"));
  whileShown("drop", (event) => add(event, event.dataTransfer));
  // Office programs copy a picture of the text beside the text.
  whileShown("paste", (event) => event.clipboardData.types.includes("text/rtf") || add(event, event.clipboardData));
}

// An empty field is left out of a request.
export const number = (input) => (input.value ? input.valueAsNumber : undefined);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
