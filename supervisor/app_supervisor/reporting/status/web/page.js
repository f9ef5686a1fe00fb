// The supervisor renders the page. This asks for it again and again, and changes only what differs.
"use strict";

const PAUSE_MS = 2000;
const PATIENCE_MS = 4000;
const GIVE_UP_MS = 20000;
const READERS_OWN = new Set(["open", "hidden"]); // attributes that an update leaves alone

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const filter = byId("filter");
let newest = 0; // the number of the last request
let nextRefresh;
let staleAlarm;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  const isText = node.nodeType === Node.TEXT_NODE;
  if ((isText || node.matches("p, tr, ol > li, .problem, .about")) && isSelected(node)) {
    byId("held").hidden = false;
  } else if (isText) {
    node.data = fresh.data;
  } else {
    for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (READERS_OWN.has(name) || value === node.getAttribute(name)) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    patchChildren(node, fresh);
  }
}

// Children with an id are matched by that, and the others by their position.
function patchChildren(parent, fresh) {
  const old = [...parent.childNodes];
  const wanted = [...fresh.childNodes].map((child, index) => {
    const match = child.id ? byId(child.id) : old[index];
    if (match?.nodeName !== child.nodeName || match.id !== child.id) return child;
    patch(match, child);
    return match;
  });
  const kept = new Set(wanted);
  for (const child of old) {
    // An app that has moved to the other list is taken from here when that list is patched.
    if (!kept.has(child) && !(child.id && fresh.ownerDocument.getElementById(child.id))) child.remove();
  }
  let cursor = parent.firstChild;
  for (const child of wanted) {
    while (cursor && !kept.has(cursor)) cursor = cursor.nextSibling;
    if (child === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(child, cursor);
  }
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  let shown = 0;
  for (const app of all("main > ul > li")) {
    const text = app.dataset.words.toLowerCase();
    const fits = words.every((word) => text.includes(word));
    app.hidden = !fits;
    shown += fits;
  }
  byId("none").hidden = shown > 0 || !filter.value;
}

// The address holds the open rows and the filter, so that a reload or a shared link shows the same.
function openRows() {
  return all("details[open] .name").map((name) => ["open", name.textContent]);
}

function updateAddress() {
  const query = new URLSearchParams([...openRows(), ...(filter.value ? [["filter", filter.value]] : [])]);
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
}

// Run `update`, and scroll so that what is being read stays where it is, even if its row is sorted elsewhere.
function keepingPlace(update) {
  const top = (element) => element.getBoundingClientRect().top;
  const below = document.querySelector("header").getBoundingClientRect().bottom;
  const isInView = (element) => element.getBoundingClientRect().bottom > below && top(element) < innerHeight;
  const focused = document.activeElement;
  const shown = all("main > ul > li").filter(isInView);
  const opened = shown.filter((row) => row.firstElementChild.open);
  const reading = opened.find((row) => row.contains(focused)) ?? opened[0];
  const parts = reading && top(reading) < below ? [...reading.querySelectorAll("section, .route")] : [];
  const anchors = reading ? [...parts.filter((part) => top(part) >= below && isInView(part)), reading] : shown;
  const places = anchors.map((anchor) => ({ anchor, was: top(anchor), list: anchor.parentElement }));
  update();
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  const place = places.find(({ anchor, list }) => anchor.isConnected && (reading || anchor.parentElement === list));
  // At the top of the page, the apps that have just gone sick should come into view.
  if (!place || (scrollY === 0 && !(reading && top(reading) > (innerHeight + place.was) / 2))) return;
  scrollBy(0, Math.round(top(place.anchor) - place.was));
}

// Show the time and the values of the point under the pointer.
function readPlot(event) {
  const plot = event.target.closest("[data-points]");
  const readout = byId("readout");
  readout.hidden = !plot;
  if (!plot) return;
  const points = plot.dataset.points.split("|");
  const box = plot.getBoundingClientRect();
  const at = Math.floor(((event.clientX - box.left) / box.width) * points.length);
  readout.textContent = points[Math.max(0, Math.min(at, points.length - 1))];
  const room = document.documentElement.clientWidth - readout.offsetWidth;
  readout.style.left = `${Math.max(0, Math.min(event.clientX - readout.offsetWidth / 2, room))}px`;
  readout.style.top = `${box.top - readout.offsetHeight}px`;
}

function setStale(stale) {
  document.body.classList.toggle("out-of-date", stale);
  byId("overview").hidden = stale;
  byId("stale").hidden = !stale;
  const notice = stale ? `Out of date since ${byId("overview").querySelector("time").textContent}` : "";
  const heading = byId("stale").firstElementChild;
  if (heading.textContent !== notice) heading.textContent = notice;
  if (stale) document.title = `${notice} · app-supervisor`;
}

async function download() {
  const reply = await fetch(`?${new URLSearchParams(openRows())}`, { signal: AbortSignal.timeout(GIVE_UP_MS) });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (!reply.ok || !page.getElementById("rest")) throw new Error("this is not the status page");
  return page;
}

async function refresh() {
  const number = ++newest;
  const began = performance.now();
  clearTimeout(nextRefresh);
  staleAlarm ??= setTimeout(setStale, PATIENCE_MS, true);
  const page = await download().catch(() => null);
  if (number !== newest) return;
  clearTimeout(staleAlarm);
  staleAlarm = undefined;
  // A large fleet takes the supervisor longer to describe, so ask it less often.
  const pause = page ? Math.min(10 * (performance.now() - began), 3 * PAUSE_MS) : 0;
  nextRefresh = setTimeout(refresh, Math.max(pause, PAUSE_MS));
  setStale(!page);
  if (!page) return;
  if (page.documentElement.dataset.version !== document.documentElement.dataset.version) location.reload();
  document.title = page.title;
  byId("held").hidden = true;
  keepingPlace(() => {
    for (const id of ["overview", "sick", "rest"]) patch(byId(id), page.getElementById(id));
    applyFilter();
  });
}

filter.hidden = false;
filter.value = new URLSearchParams(location.search).get("filter") ?? "";
applyFilter();
filter.addEventListener("input", applyFilter);
filter.addEventListener("input", updateAddress);
document.addEventListener("toggle", updateAddress, true);
document.addEventListener("toggle", (event) => event.target.open && refresh(), true);
document.addEventListener("pointermove", readPlot);
document.addEventListener("pointerdown", readPlot);
document.addEventListener("scroll", () => (byId("readout").hidden = true));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("selectionchange", () => (byId("held").hidden ||= getSelection().isCollapsed));
document.addEventListener("click", (event) => {
  // Dragging across a row to select its text should not open it.
  const row = event.target.closest("summary");
  if (row && event.detail === 1 && isSelected(row)) event.preventDefault();
});
nextRefresh = setTimeout(refresh, PAUSE_MS);
