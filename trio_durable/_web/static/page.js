// Keeps the marked parts of the page up to date. Everything else works without scripts.

const PAUSE_MS = 1000;

// What the server last said of each part, so that one which hasn't changed is left alone.
const known = new Map([...document.querySelectorAll("[data-live]")].map((p) => [p.id, p.innerHTML]));

function update(part, fresh) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(part, true);
  if (known.get(part.id) === fresh.innerHTML) return true;
  if (selected) return false;
  known.set(part.id, fresh.innerHTML);

  const opened = [...part.querySelectorAll("details[open]")].map((each) => each.id);
  const typed = [...part.querySelectorAll("input[id]")].map((each) => [each.id, each.value]);
  const focused = part.contains(document.activeElement) && document.activeElement.closest("[id]").id;
  part.replaceChildren(...fresh.childNodes);
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  for (const [id, value] of typed) Object.assign(document.getElementById(id) ?? {}, { value });
  const again = focused && document.getElementById(focused);
  if (again) (again.querySelector(":scope > summary") ?? again).focus({ preventScroll: true });
  return true;
}

async function poll() {
  if (!document.body.dataset.poll) return;
  if (!document.hidden) {
    const offline = document.getElementById("offline");
    try {
      const response = await fetch(document.body.dataset.poll);
      if (!response.ok) throw new Error(response.statusText);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const parts = [...page.querySelectorAll("[data-live]")];
      const updated = parts.map((fresh) => update(document.getElementById(fresh.id), fresh));
      if (updated.every(Boolean)) document.body.dataset.poll = page.body.dataset.poll;
      offline.hidden = true;
    } catch {
      offline.hidden = false;
    }
  }
  setTimeout(poll, PAUSE_MS);
}

setTimeout(poll, PAUSE_MS);

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
