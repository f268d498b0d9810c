// Keeps the page up to date in place, and posts its forms without leaving it.
// Without scripts every link and form still works, a page at a time.

const PAUSE_MS = 1000;
// After so long without an answer the page says so, and after much longer it asks again.
const SLOW_MS = 4000;
const GIVE_UP_MS = 40000;
// The same press within so long, with nothing typed between, is a slip and not a second action.
const BOUNCE_MS = 500;
// The longest that a press holds updates back, since a menu may swallow its release.
const PRESS_MS = 3000;
const FIELDS = "input:not([type=hidden]), textarea, select";

const byId = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Rises with each action. An answer to a request from before that is out of date, and dropped.
let actions = 0;
let acting = false;
// Actions go one after another, so that their answers are shown in order.
let lastAction = Promise.resolve();
let lastPress = {};
let pressedAt = 0;
let updatedAt = new Date();

// Saying that the page may be out of date.

function warn(text, { signIn = false } = {}) {
  const stale = text && `${text} This is how things stood at ${updatedAt.toISOString().slice(11, 19)} UTC.`;
  if (byId("warning-text").textContent !== stale) byId("warning-text").textContent = stale;
  byId("warning").hidden = !text;
  byId("sign-in").hidden = !signIn;
  byId("sign-in").href = document.body.dataset.here;
  byId("sign-in").target = [...document.querySelectorAll(FIELDS)].some(isDraft) ? "_blank" : "";
}

// Asks the server, and gives its page. `ours` is false for a proxy's own error page.
async function ask(url, options = {}) {
  const slow = setTimeout(() => warn("No answer from the server."), SLOW_MS);
  try {
    const response = await fetch(url, { ...options, signal: AbortSignal.timeout(GIVE_UP_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const problem = page.getElementById("problem-text")?.textContent;
    const ours = problem !== undefined;
    return { page, ours, problem, status: response.status, ok: response.ok && ours };
  } catch {
    return { ours: false, ok: false };
  } finally {
    clearTimeout(slow);
  }
}

function warnOf({ status, problem }) {
  if (status === 401) warn("Your sign-in has expired.", { signIn: true });
  else if (problem) warn(`${problem}.`);
  else warn(status ? `The server answered with error ${status}.` : "No answer from the server.");
}

// Updating in place.

function isDraft(field) {
  if (field.tagName === "SELECT") return field.selectedIndex > 0 && !field.selectedOptions[0].defaultSelected;
  if (field.type === "checkbox") return field.checked !== field.defaultChecked;
  return field.value !== field.defaultValue;
}

function holdsDraft(node) {
  const fields = [...(node.querySelectorAll?.(FIELDS) ?? [])];
  return fields.some((field) => isDraft(field) || field === document.activeElement);
}

// `sent` is a form that has just been acknowledged, and so has nothing left to keep.
function show(page, sent) {
  const selection = getSelection();
  const isSelected = (node) => !selection.isCollapsed && selection.containsNode(node, true);
  let held = false;
  Idiomorph.morph(document.querySelector("main"), [...page.querySelector("main").childNodes], {
    morphStyle: "innerHTML",
    callbacks: {
      beforeNodeMorphed(old, fresh) {
        // Fields belong to whoever types in them, and a form's key to `act`.
        if (old.matches?.(`${FIELDS}, [name=key], [data-own]`)) return false;
        if (old.nodeType !== Node.TEXT_NODE || old.data === fresh.data || !isSelected(old)) return true;
        held = true;
        return false;
      },
      beforeNodeRemoved(node) {
        if (node.matches?.("[data-keep]")) return false;
        if (node.matches?.("form.input") && node !== sent && holdsDraft(node)) {
          node.classList.add("withdrawn");
          return false;
        }
        if (!node.textContent.trim() || !isSelected(node)) return true;
        held = true;
        return false;
      },
      beforeAttributeUpdated: (name) => name !== "open" && name !== "aria-busy",
    },
  });
  byId("held").hidden = !held;
  document.title = page.title;
  document.body.dataset.here = page.body.dataset.here;
  // Once there is nothing more to follow, one last update is still owed to the selected text.
  if (!held) document.body.dataset.poll = page.body.dataset.poll;
  updatedAt = new Date();
  warn("");
}

async function refresh(url) {
  const before = actions;
  const answer = await ask(url);
  // A change between press and release would lose the click, or give it to something else.
  if (before !== actions || Date.now() - pressedAt < PRESS_MS) return;
  if (answer.ok) show(answer.page);
  else warnOf(answer);
}

async function follow() {
  for (let took = 0; ; ) {
    // A page that is dear to make is asked for less often.
    await sleep(Math.min(PAUSE_MS + 5 * took, SLOW_MS));
    const [url, began] = [document.body.dataset.poll, Date.now()];
    if (url && !document.hidden && !acting) await refresh(url);
    took = Date.now() - began;
  }
}

// Acting.

// An open dialog covers the page, so it has a place of its own for this.
function complain(text) {
  const inDialog = document.querySelector("dialog[open] .problem");
  (inDialog ?? byId("problem-text")).textContent = text;
  (inDialog ?? byId("problem")).hidden = !text;
}

function newKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

// A form's key changes only once the server has acknowledged it. So pressing again after a lost
// answer repeats the key, and the server acts once.
async function act(form, url, body) {
  acting = true;
  actions += 1;
  try {
    const answer = await ask(url, { method: "POST", body });
    if (answer.ok) {
      form.closest("dialog")?.close();
      complain("");
      const { here, poll } = answer.page.body.dataset;
      // A fork or a backfill leads to another page.
      if (poll && here.split("&")[0] !== document.body.dataset.here.split("&")[0]) location.assign(poll);
      form.reset();
      form.elements.key.value = newKey();
      show(answer.page, form);
      if (document.activeElement === document.body) document.querySelector("h1").focus({ preventScroll: true });
    } else if (answer.status === 401) {
      warnOf(answer);
      complain("Nothing was done, because your sign-in has expired.");
    } else {
      complain(answer.problem || "No answer came, so this may or may not have been done. It is safe to press again.");
    }
    return answer.ok;
  } finally {
    form.removeAttribute("aria-busy");
    acting = false;
  }
}

function isBounce({ target, submitter, timeStamp }) {
  const typed = [...target.querySelectorAll(FIELDS)].some(isDraft);
  return submitter && submitter === lastPress.submitter && !typed && timeStamp - lastPress.timeStamp < BOUNCE_MS;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.elements.key) return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy") || isBounce(event)) return;
  lastPress = event;
  form.setAttribute("aria-busy", "true");
  const url = form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form, event.submitter));
  const send = () => act(form, url, body);
  lastAction = lastAction.then(send, send);
  if (await lastAction) document.querySelector("form[data-continue]")?.requestSubmit();
});

document.addEventListener("click", (event) => {
  // The second half of a double click may land on whatever the first has put under the pointer.
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
  if (event.target.matches("dialog")) event.target.close();
  const opener = event.target.closest("[popovertarget]");
  if (opener && !event.defaultPrevented) {
    event.preventDefault();
    const dialog = opener.popoverTargetElement;
    dialog.querySelector(".problem").hidden = true;
    if (dialog.open) dialog.close();
    else dialog.showModal();
  }
  const dismiss = event.target.closest("[data-dismiss]");
  if (!dismiss) return;
  event.preventDefault();
  complain("");
  if (dismiss.dataset.dismiss !== "notice") return;
  actions += 1;
  document.body.dataset.poll = dismiss.href;
  byId("notice").replaceChildren();
});

document.addEventListener("keydown", (event) => {
  const { target, key, shiftKey } = event;
  const dialog = target.closest("dialog[open]");
  if (key === "Tab" && dialog) {
    // A modal dialog still lets Tab out, to the browser's own controls.
    const stops = [...dialog.querySelectorAll(`a[href], button, ${FIELDS}`)];
    if (target !== stops.at(shiftKey ? 0 : -1)) return;
    event.preventDefault();
    stops.at(shiftKey ? -1 : 0).focus();
  }
  if (key !== "Enter" || event.isComposing) return;
  const sends = target.matches("textarea.text") && !shiftKey;
  // A key that is held down is one press.
  if (sends || (event.repeat && !target.matches("textarea"))) event.preventDefault();
  if (sends && !event.repeat) target.form.requestSubmit();
});

// After Back, a browser puts what was last typed into the search, which isn't what the page shows.
addEventListener("pageshow", (event) => event.persisted && byId("search")?.reset());

document.addEventListener("pointerdown", () => (pressedAt = Date.now()));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (pressedAt = 0));

// The address bar keeps no acknowledgement, which a reload or a shared link would repeat.
if (new URLSearchParams(location.search).has("did")) history.replaceState(null, "", document.body.dataset.here);
follow();
