// The form that renames, tags, notes or deletes a session. Its words come with the button that opens it.

(() => {
  function make(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function edit({ id, fields, words, mayDelete }) {
    const dialog = make("dialog", { className: "card", ariaLabel: fields[0][2], onclose: () => dialog.remove() });
    const problem = make("p", { className: "problem", role: "alert" });
    const button = (word, className, onclick) => make("button", { type: onclick ? "button" : "submit", className, onclick }, word);
    const cancel = () => button(words.cancel, "switch", () => dialog.close());

    async function send(method, body) {
      const address = new URL(`../api/v1/session?${new URLSearchParams({ session: id })}`, location.href.replace(/\/(\?|$)/, "$1"));
      try {
        const answer = await fetch(address, { method, body: body && JSON.stringify(body) });
        if (!answer.ok) throw new Error((await answer.json()).error);
      } catch (error) {
        problem.textContent = error.message;
        return;
      }
      dialog.close();
      const isShown = new URLSearchParams(location.search).get("session") === id;
      if (method === "DELETE" && isShown) window.dash_clientside.dashtrain.go({ session: null, worker: null });
      window.dash_clientside.set_props("sessions-poll", { data: Date.now() });
    }

    function confirmDelete() {
      const back = cancel();
      const buttons = make("footer", {}, back, button(words.delete, "button danger", () => send("DELETE")));
      dialog.replaceChildren(make("p", {}, words.question), problem, buttons);
      back.focus();
    }

    const inputs = fields.map(([name, label, value]) =>
      make("label", {}, label, make(name === "note" ? "textarea" : "input", { name, value, required: name === "name" })),
    );
    const remove = mayDelete ? [button(words.delete, "switch danger", confirmDelete)] : [];
    const form = make("form", {}, ...inputs, problem, make("footer", {}, ...remove, cancel(), button(words.save, "button")));
    form.onsubmit = (event) => {
      event.preventDefault();
      const given = Object.fromEntries(new FormData(form));
      send("PATCH", { ...given, tags: given.tags.split(/[,、，]/) });
    };
    dialog.append(form);
    document.body.append(dialog);
    dialog.showModal();
  }

  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-edit]");
    if (button) edit(JSON.parse(button.dataset.edit));
  });
})();
