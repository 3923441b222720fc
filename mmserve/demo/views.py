"""The page's own HTML.

All text from the model, the user or the server goes through here, where the templates escape it.
None may go to `gr.Chatbot`: it takes a message for HTML even with `render_markdown` off, and keeps
its links and images. If the message is escaped, then so is what its Copy and Edit buttons give.

The chats are ours too, since Gradio's events lose their session with the connection.
"""

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmserve.demo import answers
from mmserve.demo.boxes import find_boxes
from mmserve.demo.examples import EXAMPLES

_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, auto_reload=False
)
_templates.globals |= {"examples": EXAMPLES, "find_boxes": find_boxes}
_templates.filters |= {
    "markdown": answers.markdown,
    "verbatim": answers.verbatim,
    "tabular": answers.tabular,
    "columns": answers.columns,
    "finest": lambda views: max(views, key=len),
    "spread": lambda items, count: [
        items[at] for at in sorted({n * (len(items) - 1) // (count - 1) for n in range(count)})
    ],
}


def render(template: str, **values: object) -> str:
    return _templates.get_template(f"{template}.html").render(values)
