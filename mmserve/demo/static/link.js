// The tab's link to its chat, which the demo keeps. See routes.py.

const IDLE_MS = 5000, RETRY_MS = 1000, SILENCE_MS = 60000;

/** The demo's own refusal, as opposed to a broken network. */
export class Refusal extends Error {}

export class Link {
    #version = null;
    #actions = Promise.resolve();
    #waking = new AbortController();

    /** The listener has `show(view)`, `showGone()` and `showOffline(isOffline)`. */
    constructor(listener) {
        this.listener = listener;
        if (!sessionStorage.chat) this.renew();
    }

    /** Takes up an empty chat. */
    renew() {
        sessionStorage.chat = crypto.getRandomValues(new Uint32Array(6)).join("-");
        sessionStorage.removeItem("hasBegun");
        this.#version = null;
        this.wake();
    }

    wake() {
        this.#waking.abort();
    }

    /** One at a time, so that a Stop cannot overtake its question. */
    act(action, fields = {}) {
        const { chat, hasBegun } = sessionStorage;
        const done = this.#actions.then(async () => {
            await post(action, { chat, has_begun: Boolean(hasBegun), ...fields }, []);
        });
        this.#actions = done.catch(() => {}).then(() => this.wake());
        return done;
    }

    async follow() {
        for (;;) {
            const { signal } = (this.#waking = new AbortController());
            const pause = await this.#look(signal);
            if (pause && !signal.aborted) {
                await new Promise((resolve) => (signal.onabort = resolve, setTimeout(resolve, pause)));
            }
        }
    }

    /** Gives the time until the next look. */
    async #look(signal) {
        const { chat, hasBegun } = sessionStorage;
        let view;
        try {
            const fields = { chat, has_begun: Boolean(hasBegun), version: this.#version };
            view = await (await post("view", fields, [signal])).json();
        } catch (error) {
            if (signal.aborted) return 0;
            const isGone = error.cause === 410;
            this.listener.showOffline(!isGone);
            if (isGone) this.listener.showGone();
            return isGone ? IDLE_MS : RETRY_MS;
        }
        if (signal.aborted) return 0;
        if (view.has_begun) sessionStorage.hasBegun = "yes";
        this.listener.showOffline(false);
        if (view.version !== this.#version) this.listener.show(view);
        this.#version = view.version;
        return view.is_busy ? 0 : IDLE_MS;
    }
}

/** Calls back with what the model's server serves: now and then, and on the returned function. */
export function watchServer(show) {
    let asked = 0, shown = 0;
    async function look() {
        const number = ++asked, signal = AbortSignal.timeout(SILENCE_MS);
        const served = await fetch("chat/server", { signal }).then((reply) => reply.json()).catch(() => null);
        if (served && number > shown) (shown = number), show(served);
    }
    look();
    setInterval(() => document.hidden || look(), IDLE_MS); // so that a lost reply stops nothing
    return look;
}

async function post(action, fields, signals) {
    const response = await fetch(`chat/${action}`, {
        method: "POST",
        headers: { "content-type": "application/json" },
        body: JSON.stringify(fields),
        signal: AbortSignal.any([...signals, AbortSignal.timeout(SILENCE_MS)]),
    });
    if (!response.ok) throw new Refusal((await response.json()).detail, { cause: response.status });
    return response;
}
