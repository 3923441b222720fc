// Runs once, in the transcript's component. Gradio supplies `element` and `trigger`.

element.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-event]");
    if (button) trigger(button.dataset.event, { index: Number(button.dataset.index) });
});

// Gradio takes files only over the message box. Elsewhere, a drop would leave the page.
function attach(event, files) {
    if (!files.length || event.target.closest?.("#message")) return;
    event.preventDefault();
    const input = document.querySelector("#message input[type=file]");
    input.files = files;
    input.dispatchEvent(new Event("change", { bubbles: true }));
}
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => attach(event, event.dataTransfer.files));
document.addEventListener("paste", (event) => attach(event, event.clipboardData.files));
