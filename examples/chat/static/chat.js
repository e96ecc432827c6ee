const form = document.querySelector("#ask");
const { send, stop, question, csrf_token } = form.elements;

question.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!send.hidden) send.click();
};
form.onsubmit = () => (send.disabled = true);

function follow(answer) {
  const source = new EventSource(answer.dataset.url); // it reconnects by itself, and misses nothing
  let reason, stopped;

  function setBusy(busy) {
    answer.ariaBusy = send.hidden = busy;
    stop.hidden = !busy;
  }

  function end(problem) {
    source.close();
    setBusy(false);
    if (!problem) return;
    const textContent = stopped ? "You stopped this answer." : problem;
    answer.after(Object.assign(document.createElement("p"), { className: "problem", textContent }));
  }

  source.onmessage = ({ data }) => {
    if (data === "[DONE]") return end(reason === "stop" && answer.textContent ? null : "This answer is incomplete.");
    const { choices, error } = JSON.parse(data);
    if (error) return end(`This answer broke off. ${error.message}`);
    answer.append(choices?.[0]?.delta?.content ?? ""); // as text, never as HTML
    reason = choices?.[0]?.finish_reason ?? reason;
  };
  source.onerror = () => {
    if (source.readyState === EventSource.CLOSED) end("This answer was stopped or broke off.");
  };
  stop.onclick = () => {
    stopped = true;
    fetch(answer.dataset.url, { method: "DELETE", headers: { "X-CSRFToken": csrf_token.value } });
  };
  setBusy(true);
}

document.querySelectorAll("[data-url]").forEach(follow);
