"""The page's components. Their events run in the browser, in the `Page` of static/page.js."""

from typing import Any

import gradio as gr

from mmserve.client.client import ANSWER_TOKENS
from mmserve.demo.chat import Options
from mmserve.demo.views import render

_UPLOAD_SECONDS = 3600  # this often, the uploads that are older than this are deleted
_SCHEMA = '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}'
# The script reaches Gradio's components only through events, which exist once they are quoted here.
_START = f"""// "act", "giveBack", "restoreOptions", "listAdapters", "showCode"
window.demo = import(new URL("demo/page.js", location))
    .then(({{ start }}) => start(trigger, {list(Options.__struct_fields__)}))"""

Controls = dict[str, Any]  # by their field of Options


def build_page(detail: str) -> gr.Blocks:
    blocks = gr.Blocks(
        title="mmserve", analytics_enabled=False, delete_cache=(_UPLOAD_SECONDS,) * 2
    )
    with blocks:
        with gr.Row(elem_id="top"):
            _html(render("header"), "header")
            gr.Button("New chat", size="md", scale=0, min_width=0, elem_id="new-chat")
        with gr.Row():
            with gr.Column(scale=13, min_width=320, elem_id="conversation"):
                page = _html(render("conversation"), "transcript", _START)
                message = _message_box()
            with gr.Column(scale=7, min_width=300), gr.Tabs(elem_id="side"):
                with gr.Tab("What the model saw"):
                    _html('<div id="figures"></div>', "seen")
                    controls = _picture_controls(detail)
                    camera = _camera()
                with gr.Tab("Settings"):
                    controls |= _answer_controls()
                with gr.Tab("Code"):
                    code = _code()

        options, adapter = (
            [controls[name] for name in Options.__struct_fields__],
            controls["adapter"],
        )
        _on(message.submit, "send", [message, *options], [message])
        _on(message.stop, "stop", [], [])
        _on(camera.input, "attachPhoto", [camera, message], [camera, message])
        _on(page.act, "act", options, [])
        _on(page.giveBack, "giveBack", [message], [message])
        _on(page.showCode, "showCode", [], code)
        restored = _on(page.restoreOptions, "restoreOptions", [], options)
        for event in page.listAdapters, restored.then:
            _on(event, "listAdapters", [adapter], [adapter])
    return blocks


def _on(event: Any, method: str, inputs: list[Any], outputs: list[Any]) -> Any:
    script = f"async (...values) => (await window.demo).{method}(...values)"
    return event(None, inputs, outputs, js=script)


def _message_box() -> gr.MultimodalTextbox:
    return gr.MultimodalTextbox(
        placeholder="Ask about your files",
        label="Message",
        show_label=False,
        file_count="multiple",
        max_lines=6,
        max_plain_text_length=10**9,  # or a long paste would become a file
        submit_btn="Send",
        stop_btn="Stop",
        interactive=True,
        elem_id="message",
    )


def _picture_controls(detail: str) -> Controls:
    details = [("Low", "low"), ("Full", "auto")]
    with gr.Row(elem_id="looking"):
        return {
            "detail": gr.Radio(
                details, value=detail, label="Detail", info="Low is quicker", min_width=190
            ),
            "pages": gr.Textbox(
                label="PDF pages",
                info="As in 1-3, 7",
                placeholder="All",
                max_lines=1,
                min_width=100,
            ),
        }


def _camera() -> gr.Image:
    with gr.Accordion("Take a photo", open=False):
        return gr.Image(
            sources=["webcam"],
            webcam_options=gr.WebcamOptions(mirror=False),  # or writing would be reversed
            show_label=False,
            elem_id="camera",
        )


def _answer_controls() -> Controls:
    return {
        "adapter": gr.Dropdown([("None", "")], value="", label="Adapter", visible="hidden"),
        "system": gr.Textbox(label="System prompt", lines=2, placeholder="Answer in French."),
        "schema": gr.Textbox(
            label="JSON schema",
            info="The answer fits it, and is shown as a table. Ask for the same fields in words.",
            lines=3,
            placeholder=_SCHEMA,
            elem_id="schema",
        ),
        "max_tokens": gr.Number(
            0, label="Most tokens", info=f"0 is {ANSWER_TOKENS}, or more for a model that thinks."
        ),
        "temperature": gr.Slider(0, 2, value=0, step=0.05, label="Temperature", buttons=[]),
        "top_p": gr.Slider(0.05, 1, value=1, step=0.05, label="Top-p", buttons=[]),
    }


def _code() -> list[gr.Code]:
    gr.Markdown(
        "The latest request, as a program. Run it where your files are. "
        "Of two files with one name, the second has -2 added.",
        elem_id="about-code",
    )
    return [
        gr.Code(
            language=language,
            label=label,
            interactive=False,
            max_lines=14,
            show_line_numbers=False,
            buttons=["copy"],
            elem_id=label.lower(),
        )
        for label, language in [("curl", "shell"), ("Python", "python")]
    ]


def _html(value: str, id: str, script: str | None = None) -> gr.HTML:
    return gr.HTML(value, elem_id=id, js_on_load=script, apply_default_css=False)
