// The pages work without this script.

// A page that shows a new secret forgets its form, so that a refresh does not rotate the key again.
const secret = document.querySelector("#secret");
if (secret) history.replaceState(null, "", secret.dataset.address);

// Browsers offer the clipboard on HTTPS and loopback only. Elsewhere the text is selected.
for (const button of document.querySelectorAll("button.copy")) {
  button.hidden = false;
  button.onclick = async () => {
    const text = button.nextElementSibling;
    getSelection().selectAllChildren(text);
    await navigator.clipboard?.writeText(text.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
}

// The overview replaces all above its snippets every few seconds.
const clients = document.querySelector("#clients");
async function refresh() {
  const selected = getSelection().isCollapsed ? null : getSelection().anchorNode;
  const inUse = [selected, document.querySelector("main :focus-visible")].some(each => each && !clients.contains(each));
  try {
    if (document.hidden || inUse) return;
    const address = location.origin + location.pathname + location.search;
    const reply = await fetch(address, {signal: AbortSignal.timeout(10000)});
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    const parts = [...fresh.querySelector("#clients").parentNode.querySelectorAll(":scope > :has(~ #clients)")];
    while (clients.previousSibling) clients.previousSibling.remove();
    clients.before(...parts);
    document.querySelector("footer").replaceWith(fresh.querySelector("footer"));
  } catch {
    document.querySelector("#stale").hidden = false;
  } finally {
    setTimeout(refresh, 4000);
  }
}
if (clients) setTimeout(refresh, 4000);
