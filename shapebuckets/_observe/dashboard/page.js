// Keeps the page live.

const POLL_MS = 1500;
// Behind Ray's proxy each request reaches any replica. The page stays with one by asking again.
const TRIES_FOR_THE_SAME_PROCESS = 30;
const main = document.querySelector("main");

let shown = null;
let copied = null;
let hasReplicas = false;
let isAwaitingTheEnd = false;
// The browser looks for the address's card before there is one.
let unreached = location.hash.slice(1);

function render() {
  if (!shown) return;
  const scrolled = [...main.querySelectorAll(".scroll")].map((node) => [node, node.scrollLeft, node.scrollTop]);
  const inCard = main.clientWidth - 34;
  patch(main, cards(shown, innerWidth > 760 ? (inCard - 28) * 0.55 : inCard));
  for (const [node, left, top] of scrolled) {
    if (node.scrollLeft !== left || node.scrollTop !== top) node.scrollTo(left, top); // it was moved
  }
  const target = unreached && document.getElementById(unreached);
  if (target) {
    unreached = "";
    target.scrollIntoView();
  }
  const { host, pid } = shown.process;
  say("#process", `${hasReplicas ? "One replica of several: process" : "Process"} ${pid} on ${host}`);
}

function say(selector, text) {
  const node = document.querySelector(selector);
  patch(node, [new Text(text)]);
  return node;
}

function showStatus(tone, text, trouble = "") {
  say("#status", text).className = tone;
  Object.assign(say("#trouble", trouble), { hidden: !trouble, className: `card ${tone}` });
  main.classList.toggle("stale", tone === "bad");
}

async function ask(route = "data", seconds = 10) {
  // Not a relative URL, which `fetch` refuses if the page's own has a password in it.
  const url = `${location.origin}${location.pathname.replace(/\/$/, "")}/${route}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(seconds * 1000), cache: "no-store" }).catch(() => null);
  return { status: response?.status, data: response?.ok && (await response.json().catch(() => null)) };
}

async function askTheSameProcess() {
  let answer;
  for (let tries = 0; tries < TRIES_FOR_THE_SAME_PROCESS; tries++) {
    answer = await ask();
    if (!answer.data || !shown) break;
    if (answer.data.process?.id === shown.process.id) {
      hasReplicas ||= tries > 0;
      break;
    }
  }
  return answer;
}

function show(data) {
  // A poll that was under way as the process ended must not replace its last figures.
  if (shown?.ended_at && data.process?.id === shown.process.id) return;
  try {
    shown = data;
    render();
  } catch (error) {
    shown = null;
    showStatus("bad", "Out of date", "This page cannot read the process's data. Reload it.");
    throw error;
  }
  if (data.ended_at) showStatus("plain", "Ended", `The process ended at ${clockTime(data.ended_at)}. These are its final figures.`);
  else showStatus("good", "Live");
}

function showSilence() {
  if (shown?.ended_at) return;
  let figures = "";
  if (shown) {
    shown = { ...shown, is_silent: true };
    render();
    figures = ` These figures are from ${clockTime(nowOf(shown))}, and may not be its last.`;
  }
  showStatus("bad", "Not answering", `The process has gone, or cannot be reached.${figures} Still trying…`);
}

/** The process answers as it ends. Until then it answers 204 now and again, to see if we are still here. */
async function awaitTheEnd() {
  isAwaitingTheEnd = true;
  let answer;
  do answer = await ask("end", 60);
  while (answer.status === 204);
  isAwaitingTheEnd = false;
  if (answer.data) show(answer.data);
}

async function poll() {
  const { status, data } = await askTheSameProcess();
  setTimeout(poll, POLL_MS);
  if (data) {
    if (data.tells_its_end && !data.ended_at && !isAwaitingTheEnd) awaitTheEnd();
    show(data);
  } else if (status === 401) {
    showStatus("bad", "Locked", "The worker wants its token. Reload, and give it as the password.");
  } else {
    showSilence();
  }
}

main.addEventListener("click", ({ target }) => {
  if (!target.matches(".paste button")) return;
  // `navigator.clipboard` is missing on plain HTTP, which is how most workers are reached.
  getSelection().selectAllChildren(target.previousSibling);
  if (document.execCommand("copy")) copied = target.previousSibling.textContent;
  render();
  setTimeout(() => (copied = null), POLL_MS);
});
addEventListener("hashchange", () => (unreached = ""));
addEventListener("resize", render);
poll();
